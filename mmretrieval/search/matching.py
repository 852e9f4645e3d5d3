"""Whether a library has anything that matches a text, and which everyday texts it has something for."""

import math

import numpy as np

from mmretrieval.encode.subjects import SUBJECTS, Subjects

JUDGED = 5
"""How many of the best results are looked at."""
NO_MATCH = "Nothing matches this well; these are only the closest pictures."

_EXAMPLE_FIT = 2.5


def needed_fit(pictures: int) -> float:
    """The more pictures there are, the better the best of them fits by chance."""
    return min(1.25 + 0.25 * math.log10(max(pictures, 10)), 2.1)


def matches_well(subjects: Subjects, text: np.ndarray, best: np.ndarray, pictures: int) -> bool:
    """Judges a text [dimension] by its `best` results [JUDGED, dimension] among so many pictures."""
    return bool(len(best) and subjects.fit(best, text[None]).max() >= needed_fit(pictures))


def example_queries(subjects: Subjects, pictures: np.ndarray, count: int) -> list[str]:
    """Each picture [n, dimension] votes for the one subject that fits it best, so that the examples differ."""
    fit = subjects.fit(pictures, subjects.vectors)
    choice, strength = fit.argmax(axis=1), fit.max(axis=1)
    votes = np.bincount(choice, np.maximum(strength - _EXAMPLE_FIT, 0), len(SUBJECTS))
    return [SUBJECTS[subject] for subject in np.argsort(-votes, kind="stable")[: max(count, 0)] if votes[subject]]
