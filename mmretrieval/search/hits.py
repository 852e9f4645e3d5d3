"""What a search returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mmretrieval.index.catalogue import Entry
from mmretrieval.index.notes import Notes


@dataclass(frozen=True)
class Hit:
    id: int
    path: str
    score: float | None
    """The cosine between the query and the picture, if there is a query. Those of two queries are not comparable."""
    captions: tuple[str, ...]
    label: str | None
    metadata: dict[str, Any]
    copies: tuple[str, ...]
    """The paths of other files with the same content."""
    taken: str | None
    """The camera's local time, as `2019-06-30T14:05:00`."""
    tags: tuple[str, ...]


class Results(list[Hit]):
    """Hits, best first."""

    def __init__(self, hits: Iterable[Hit] = (), notices: Iterable[str] = (), good_match: bool | None = None) -> None:
        super().__init__(hits)
        self.notices = list(notices)
        """Sentences to show with the hits."""
        self.good_match = good_match
        """Whether anything matches well. Only a search by text alone is judged."""


def make_hits(matches: Sequence[tuple[float | None, Sequence[Entry]]], notes: Notes) -> list[Hit]:
    """A hit for each score with the copies of its picture."""
    tags = notes.tags_of(entry.digest for _, (entry, *_) in matches)
    return [
        Hit(
            entry.id,
            entry.sample.path,
            score and max(-1.0, min(score, 1.0)),  # The stored vectors are rounded.
            entry.sample.captions,
            entry.sample.label,
            entry.sample.metadata,
            tuple(copy.sample.path for copy in copies),
            entry.taken,
            tuple(tags.get(entry.digest, ())),
        )
        for score, (entry, *copies) in matches
    ]
