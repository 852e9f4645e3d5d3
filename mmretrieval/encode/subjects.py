"""How well a text fits a picture, on a scale that is the same for all texts, pictures and models.

A cosine does not say so. Its level depends on the model and on the picture, and a detailed caption can reach a much
higher one than a single word can. So a text is held against a fixed list of everyday subjects.
"""

from pathlib import Path

import numpy as np

from mmretrieval.cache import UnwritableCacheError, cached
from mmretrieval.encode.model import Model

SUBJECTS = tuple(Path(__file__).with_name("subjects.txt").read_text(encoding="utf-8").splitlines())

_VAGUEST = 0.75
"""Even a text that is as good as empty must stand out somewhat."""


class Subjects:
    def __init__(self, vectors: np.ndarray) -> None:
        """`vectors` [subjects, dimension] are those of `SUBJECTS`."""
        self.vectors = vectors
        self._centre = vectors.mean(axis=0)
        self._offsets = vectors - self._centre
        self._radius = np.sqrt(np.square(self._offsets).sum(axis=1).mean())

    def fit(self, pictures: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """[pictures, texts] from unit vectors: about 0 for an unrelated text, and 2 or more for one that fits.

        It is how many standard deviations the text's cosine lies above the subjects' cosines with the same picture,
        divided by how specific the text is: its distance from the subjects' centre, in units of their own.
        """
        pictures, offsets = np.asarray(pictures, np.float32), texts - self._centre
        spread = (pictures @ self._offsets.T).std(axis=1, keepdims=True)
        specificity = np.maximum(np.linalg.norm(offsets, axis=1) / self._radius, _VAGUEST)
        return pictures @ offsets.T / (spread * specificity)


def load_subjects(model: Model) -> Subjects:
    """The subjects are encoded once for a model, and then come from the cache."""

    def write(entry: Path) -> None:
        with entry.open("wb") as file:
            np.save(file, model.encode_texts(SUBJECTS))

    def read(entry: Path) -> np.ndarray:
        return np.array(np.lib.format.open_memmap(entry, mode="r")).reshape(len(SUBJECTS), model.dimension)

    try:
        return Subjects(cached("subjects", (model.checkpoint.fingerprint, SUBJECTS), write, read))
    except UnwritableCacheError:
        return Subjects(model.encode_texts(SUBJECTS))
