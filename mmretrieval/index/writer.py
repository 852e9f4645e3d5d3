"""The one writer of an index, which adds in small commits, so that a kill loses only moments of work."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from mmretrieval.encode.model import Model
from mmretrieval.errors import UserError, is_full_disk, reason
from mmretrieval.index import layout
from mmretrieval.index.catalogue import Addition
from mmretrieval.index.store import Store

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
        return digest in self._vectors or bool(self.store.catalogue.rows_of([digest]))

    def add(self, additions: list[Addition], vectors: dict[bytes, np.ndarray]) -> None:
        """Each picture's digest must be known, or be among these new vectors."""
        self._additions += additions
        self._vectors |= vectors
        self.new_vectors += len(vectors)
        waiting = max(len(self._additions), len(self._vectors))
        if waiting >= _COMMIT_PICTURES or time.monotonic() - self._committed_at > _COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        vectors, additions = self._vectors, self._additions
        self._vectors, self._additions, self._committed_at = {}, [], time.monotonic()
        if vectors or additions:
            self.store.append(vectors, additions)


@contextmanager
def writing(store: Store) -> Iterator[Writer]:
    """What was added is committed even after an error."""
    writer = Writer(store)
    try:
        yield writer
    finally:
        writer.commit()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Holds the writer's lock, and clears away what does not count before and after."""
    from filelock import FileLock, Timeout

    try:
        lock = FileLock(folder / layout.LOCK_FILE).acquire(timeout=0)
    except Timeout as error:
        raise UserError(f"Another run is writing to the index {folder}; wait for it to finish.") from error
    with lock:
        layout.sweep(folder)
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            if isinstance(error, OSError) and not is_full_disk(error):
                raise
            raise UserError(
                f"Cannot finish writing the index {folder} ({reason(error)}); it is still usable, "
                "so check that its disk has room and run the command again."
            ) from error
        finally:
            layout.sweep(folder)


def store_for(folder: Path, model: Model) -> Store:
    """The index's store, which is made if it is new. Needs the writer's lock."""
    if layout.is_index(folder):
        with closing(Store(folder)) as store:
            # A run that failed before its first picture does not tie the index to its model.
            if store.catalogue.vector_count() or store.fingerprint == model.checkpoint.fingerprint:
                store.require_model(model.checkpoint)
                return Store(folder)
    store = Store.create(folder, model.checkpoint, model.dimension)
    store.publish()
    return store
