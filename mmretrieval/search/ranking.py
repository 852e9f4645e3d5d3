"""From the parts of a query to its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mmretrieval.encode.subjects import Subjects
from mmretrieval.errors import UserError
from mmretrieval.index.filters import Filter
from mmretrieval.index.notes import Notes, Query
from mmretrieval.index.snapshot import Snapshot
from mmretrieval.search.hits import Results, make_hits
from mmretrieval.search.marks import feedback, text_key
from mmretrieval.search.matching import JUDGED, NO_MATCH, matches_well
from mmretrieval.search.terms import Part

AVOID_WEIGHT = 0.5
"""At full weight, the best results would be whatever is least like the avoided thing."""


@dataclass(frozen=True)
class Search:
    liked: Sequence[Part]
    avoided: Sequence[Part]
    filter: Filter
    within: frozenset[bytes] | None
    marks: bool

    def run(self, snapshot: Snapshot, notes: Notes, subjects: Callable[[], Subjects], top: int) -> Results:
        if not self.liked:
            raise UserError("There is nothing to search for; give a text or a picture.")
        marks = notes.marks(key) if self.marks and (key := self._key()) else {}
        without = {entry.digest for part in (*self.liked, *self.avoided) for entry in part.entries}
        without.update(digest for digest, good in marks.items() if not good)
        judged = len(self.liked) == 1 and self.liked[0].text is not None
        query = self._vector(feedback(snapshot, marks) if marks else None)
        count = max(top, JUDGED) if judged else top
        matches = snapshot.nearest(query, count, filter=self.filter, within=self.within, without=without)
        results = Results(make_hits(matches[:top], notes), self._copy_notices())
        if judged:
            best = [entry for _, (entry, *_) in matches[:JUDGED]]
            results.good_match = any(marks.get(entry.digest) for entry in best) or matches_well(
                subjects(), self.liked[0].vector, snapshot.vectors[[entry.row for entry in best]], len(snapshot.vectors)
            )
        if not matches:
            narrowed = self.filter or self.within is not None
            results.notices.append("No picture passes the filters." if narrowed else "There is no picture to show.")
        elif results.good_match is False:
            results.notices.append(NO_MATCH)
        return results

    def _key(self) -> Query | None:
        """Marks belong to the first term."""
        first = self.liked[0]
        return text_key(first.text) if first.text else next((entry.digest for entry in first.entries), None)

    def _vector(self, step: np.ndarray | None) -> np.ndarray:
        terms = [part.weight * part.vector for part in self.liked]
        terms += [-AVOID_WEIGHT * part.weight * part.vector for part in self.avoided]
        query = sum(terms, 0 if step is None else self.liked[0].weight * step)
        if (length := np.linalg.norm(query)) <= 1e-4 * max(part.weight for part in self.liked):
            raise UserError("The terms of the search cancel each other out; change one of them, or its weight.")
        return np.asarray(query / length, np.float32)

    def _copy_notices(self) -> list[str]:
        return [
            f"The index has this very picture as {part.entries[0].sample.path}, which is left out of the results."
            for part in self.liked
            if part.outside and part.entries
        ]
