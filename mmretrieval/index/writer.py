"""Adding to a store in small commits, so that a kill loses only moments of work."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from mmretrieval.encode.model import Model
from mmretrieval.errors import UserError
from mmretrieval.index.catalogue import Addition
from mmretrieval.index.store import LOCK_FILE, Store

_COMMIT_SECONDS = 2
_COMMIT_PICTURES = 20_000


class Writer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.new_vectors = 0
        self._vectors: dict[bytes, np.ndarray] = {}
        self._additions: list[Addition] = []
        self._committed_at = time.monotonic()

    def knows(self, digest: bytes) -> bool:
        return digest in self._vectors or self.store.catalogue.has_vector(digest)

    def add_vector(self, digest: bytes, vector: np.ndarray) -> None:
        self._vectors[digest] = vector
        self.new_vectors += 1

    def add_picture(self, addition: Addition) -> None:
        """Its digest must be known."""
        self._additions.append(addition)
        if len(self._additions) >= _COMMIT_PICTURES or time.monotonic() - self._committed_at > _COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        vectors, additions = self._vectors, self._additions
        self._vectors, self._additions, self._committed_at = {}, [], time.monotonic()
        self.store.append(vectors, additions)


@contextmanager
def open_writer(folder: Path, model: Model) -> Iterator[Writer]:
    """The one writer of an index, which is made if it is new. What was added is committed even after an error."""
    Store.claim(folder)
    try:
        lock = FileLock(folder / LOCK_FILE).acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another run is writing to the index {folder}; wait for it to finish.") from error
    with lock:
        if not Store.has_vectors(folder):  # A run that failed before its first picture has no claim.
            Store.create(folder, model.checkpoint, model.dimension)
        with closing(Store(folder)) as store:
            store.require_model(model.checkpoint)
            writer = Writer(store)
            try:
                yield writer
            finally:
                writer.commit()
