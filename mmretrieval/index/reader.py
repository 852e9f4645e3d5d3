"""Reading an index while it may be written."""

import threading
from collections.abc import Collection
from typing import Any

import numpy as np

from mmretrieval.files import StrPath
from mmretrieval.index.catalogue import Entry
from mmretrieval.index.faiss_process import FaissProcess
from mmretrieval.index.filters import Filter
from mmretrieval.index.snapshot import Match, Snapshot
from mmretrieval.index.store import Store


class Reader:
    """Answers from the index as it is at each call. Any number of threads may use one.

    A compaction renumbers the rows, and a model change replaces the vectors. So steps that belong together, such as
    encoding a query with the store's model and searching with it, should share one `snapshot()`.
    """

    def __init__(self, folder: StrPath) -> None:
        self._turn = threading.Lock()
        self._faiss = FaissProcess(threads=1)
        self._snapshot = Snapshot(Store(folder), self._faiss)

    def snapshot(self) -> Snapshot:
        with self._turn:
            store = self._snapshot.store
            if store.is_replaced():  # The old one closes once the searches that still use it are done.
                self._snapshot = Snapshot(Store(store.folder), self._faiss)
            elif store.version() != self._snapshot.version:
                self._snapshot = Snapshot(store, self._faiss)
            return self._snapshot

    @property
    def store(self) -> Store:
        return self.snapshot().store

    @property
    def version(self) -> str:
        """Changes whenever the content does."""
        return self.snapshot().version

    def nearest(
        self,
        query: np.ndarray,
        top: int,
        *,
        filter: Filter | None = None,
        within: Collection[bytes] | None = None,
        without: Collection[bytes] = (),
    ) -> list[Match]:
        return self.snapshot().nearest(query, top, filter=filter, within=within, without=without)

    def first(
        self, count: int, *, filter: Filter | None = None, within: Collection[bytes] | None = None
    ) -> list[list[Entry]]:
        return self.snapshot().first(count, filter=filter, within=within)

    def live_rows(self, filter: Filter | None = None) -> np.ndarray:
        return self.snapshot().live_rows(filter)

    def folders(self) -> dict[str, int]:
        return self.snapshot().folders()

    def describe(self) -> dict[str, Any]:
        return self.snapshot().describe()

    def close(self) -> None:
        self._faiss.close()
        self._snapshot.store.close()
