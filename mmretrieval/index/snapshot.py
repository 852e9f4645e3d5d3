"""Questions to one version of an index."""

import os
from collections import Counter
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from mmretrieval.errors import UserError
from mmretrieval.files import size_on_disk
from mmretrieval.index.catalogue import Entry
from mmretrieval.index.faiss_process import FaissProcess
from mmretrieval.index.filters import Filter, folders_above
from mmretrieval.index.layout import FORMAT_VERSION
from mmretrieval.index.ranking import Ranker, Selection
from mmretrieval.index.store import Store

Match = tuple[float, list[Entry]]
"""A cosine, and the copies of one picture, oldest entry first."""

_KEPT_SELECTIONS = 16
_NO_FILTER = Filter()


class Snapshot:
    def __init__(self, store: Store, faiss: FaissProcess) -> None:
        self.store = store
        self.version = store.version()
        self._ranker = Ranker(store, faiss)
        self.vectors = self._ranker.vectors
        self._selections: dict[object, Selection] = {}

    def nearest(
        self,
        query: np.ndarray,
        top: int,
        *,
        filter: Filter | None = None,
        within: Collection[bytes] | None = None,
        without: Collection[bytes] = (),
    ) -> list[Match]:
        """The best `top` distinct pictures for a unit vector [dimension], each with its copies that pass the filter.

        `within` and `without` are digests: the only pictures that may be returned, and those that may not.
        """
        if query.shape != (self.store.dimension,):
            raise UserError(f"The query has {query.size} numbers; this index takes {self.store.dimension}.")
        query, filter, unwanted = query.astype(np.float32), filter or _NO_FILTER, frozenset(without)
        k = top + len(unwanted)
        if not filter and within is None:
            # Few rows are those of deleted pictures, so looking a little further beats finding out which they all are.
            for reach in (k, 2 * k + 16):
                matches = self._matches(*self._ranker.nearest(query, reach), filter, unwanted)
                if len(matches) >= top or reach >= len(self.vectors):
                    return matches[:top]
        return self._matches(*self._ranker.nearest(query, k, self._selection(filter, within)), filter, unwanted)[:top]

    def first(
        self, count: int, *, filter: Filter | None = None, within: Collection[bytes] | None = None
    ) -> list[list[Entry]]:
        """The pictures that were indexed first, each with its copies."""
        filter = filter or _NO_FILTER
        rows = self._selection(filter, within).rows[:count]
        return [copies for _, copies in self._matches(np.zeros(len(rows)), rows, filter)]

    def live_rows(self, filter: Filter | None = None) -> np.ndarray:
        """The rows of `vectors`, in order, that belong to a picture which passes the filter."""
        return np.flatnonzero(self._selection(filter or _NO_FILTER, None).mask)

    @cached_property
    def count(self) -> int:
        """Of pictures, copies included."""
        return self.store.catalogue.picture_count()

    def folders(self) -> dict[str, int]:
        """Each folder and shard, from the deepest that holds them all, with the number of pictures at or below it."""
        return dict(self._folders)

    def describe(self) -> dict[str, Any]:
        store, structure = self.store, self._ranker.structure
        return {
            "count": self.count,
            "model": store.model_name,
            "fingerprint": store.fingerprint,
            "dimension": store.dimension,
            "size": size_on_disk(store.folder),
            "kind": structure.kind if structure else "exact",
            "recall": structure.recall if structure else 1.0,  # An exact search is what recall is measured against.
            "text_recall": structure.text_recall if structure else 1.0,
            "picture_recall": structure.picture_recall if structure else 1.0,
            "structure_size": structure.size if structure else 0,
            "unused_vectors": store.catalogue.unused_count(),
            "format_version": FORMAT_VERSION,
            "sources": store.catalogue.sources(),
            "skipped": [{"path": path, "reason": why} for path, why in store.catalogue.skipped().items()],
        }

    @cached_property
    def _folders(self) -> dict[str, int]:
        direct = self.store.catalogue.folder_counts()
        totals: Counter[str] = Counter()
        for folder, count in direct.items():
            totals.update(dict.fromkeys(folders_above(folder + os.sep), count))
        everything = direct.total()
        above = set(sorted((folder for folder, count in totals.items() if count == everything), key=len)[:-1])
        return {folder: totals[folder] for folder in sorted(totals) if folder not in above}

    def _matches(
        self, scores: np.ndarray, rows: np.ndarray, filter: Filter, unwanted: Collection[bytes] = ()
    ) -> list[Match]:
        copies: dict[int, list[Entry]] = {}
        for entry in self.store.catalogue.by_rows(rows.tolist(), filter.condition()):
            if entry.digest not in unwanted:
                copies.setdefault(entry.row, []).append(entry)
        ranked = zip(scores.tolist(), rows.tolist(), strict=True)
        return [(score, copies[row]) for score, row in ranked if row in copies]

    def _selection(self, filter: Filter, within: Collection[bytes] | None) -> Selection:
        """It takes a pass over the catalogue, so the latest ones are kept."""
        condition, digests = filter.condition(), None if within is None else frozenset(within)
        if found := self._selections.get((condition, digests)):
            return found
        if digests is None:
            found = Selection(self.store.catalogue.row_mask(condition, len(self.vectors)))
        else:
            rows = np.fromiter(self.store.catalogue.rows_of(digests).values(), np.int64)
            found = Selection(np.isin(np.arange(len(self.vectors)), rows) & self._selection(filter, None).mask)
        # A new dict each time, which threads can share without a lock.
        self._selections = dict([*self._selections.items(), ((condition, digests), found)][-_KEPT_SELECTIONS:])
        return found
