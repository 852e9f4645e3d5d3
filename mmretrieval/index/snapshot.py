"""Questions to one version of an index."""

import os
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from mmretrieval.errors import UserError
from mmretrieval.files import size_on_disk
from mmretrieval.index import exact
from mmretrieval.index.catalogue import FORMAT_VERSION, Entry
from mmretrieval.index.filters import Filter
from mmretrieval.index.store import Store

Match = tuple[float, list[Entry]]
"""A cosine, and the copies of one picture, oldest entry first."""


class Snapshot:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.version = store.version()
        self.vectors = store.vectors()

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
        catalogue, rows = self.store.catalogue, self.live_rows(filter)
        if within is not None:
            rows = np.intersect1d(rows, list(catalogue.rows_of(within).values())).astype(int)
        rows = np.setdiff1d(rows, list(catalogue.rows_of(without).values()))
        scores, rows = exact.best(exact.cosines(self.vectors, query, rows), rows, top)
        copies: dict[int, list[Entry]] = {}
        for entry in catalogue.by_rows(rows.tolist(), (filter or Filter()).condition()):
            copies.setdefault(entry.row, []).append(entry)
        return [
            (score, copies[row]) for score, row in zip(scores.tolist(), rows.tolist(), strict=True) if row in copies
        ]

    def live_rows(self, filter: Filter | None = None) -> np.ndarray:
        """The rows of `vectors`, in order, that belong to a picture which passes the filter."""
        return np.flatnonzero(self.store.catalogue.row_mask((filter or Filter()).condition(), len(self.vectors)))

    def folders(self) -> dict[str, int]:
        """Each folder and shard, from the deepest that holds them all, with the number of pictures at or below it."""
        direct = self.store.catalogue.folder_counts()
        totals: Counter[str] = Counter()
        for folder, count in direct.items():
            while folder:
                totals[folder] += count
                folder = folder.rpartition(os.sep)[0]
        whole = [folder for folder, count in totals.items() if count == direct.total()]
        above = set(sorted(whole, key=len)[:-1])
        return {folder: totals[folder] for folder in sorted(totals) if folder not in above}

    def describe(self) -> dict[str, Any]:
        store, catalogue = self.store, self.store.catalogue
        return {
            "count": catalogue.picture_count(),
            "model": store.model_name,
            "fingerprint": store.fingerprint,
            "dimension": store.dimension,
            "size": size_on_disk(store.folder),
            "kind": "exact",
            "recall": 1.0,  # An exact search is what recall is measured against.
            "format_version": FORMAT_VERSION,
            "sources": catalogue.sources(),
            "skipped": [{"path": path, "reason": why} for path, why in catalogue.skipped().items()],
        }
