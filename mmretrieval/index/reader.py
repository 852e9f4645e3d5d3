"""Reading an index while it may be written."""

import threading

from mmretrieval.files import StrPath
from mmretrieval.index.faiss_process import FaissProcess
from mmretrieval.index.snapshot import Snapshot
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

    def close(self) -> None:
        self._faiss.close()
        self._snapshot.store.close()
