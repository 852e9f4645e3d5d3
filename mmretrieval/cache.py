"""Things that are slow to make and can always be made again, kept in the user's cache folder."""

import hashlib
import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from mmretrieval.errors import UserError, on_full_disk, reason
from mmretrieval.files import absolute, remove, size_on_disk, staged, stamp

log = logging.getLogger(__name__)

T = TypeVar("T")

GIB = 1 << 30
_DAMAGE = (OSError, ValueError, LookupError, TypeError)


class UnwritableCacheError(UserError):
    """An entry is missing, and cannot be made."""

    @classmethod
    def after(cls, error: Exception) -> Self:
        return cls(
            f"Cannot write to the cache {cache_folder()} ({reason(error)}); set MMRETRIEVAL_CACHE to another folder."
        )


def cache_folder() -> Path:
    """The folder named by `MMRETRIEVAL_CACHE`, or the platform's usual place."""
    if chosen := os.environ.get("MMRETRIEVAL_CACHE"):
        return absolute(chosen)
    import platformdirs

    return platformdirs.user_cache_path("mmretrieval", appauthor=False)


def entry_path(kind: str, key: object) -> Path:
    """Where the entry for `key` lies. The key's `repr` must cover all that the entry depends on."""
    return cache_folder() / kind / key_name(key)


def key_name(key: object) -> str:
    """A file name that stands for the key."""
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


def cached(
    kind: str, key: object, write: Callable[[Path], object], read: Callable[[Path], T], *, limit: int | None = None
) -> T:
    """Reads a cached file or folder. If it is missing, or `read` finds it damaged, `write` makes it first.

    Once entries of this kind take more than `limit` bytes, the least recently used ones go.
    """
    path = entry_path(kind, key)
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(path)
    with suppress(*_DAMAGE):
        return read(path)

    with _locked(path, wait=True):
        with suppress(*_DAMAGE):  # Another process may have made it while we waited.
            return read(path)
        remove(path)
        _sweep(path)
        with on_full_disk(UnwritableCacheError.after), staged(path) as draft:
            write(draft)
        value = read(path)
    if limit is not None:
        _trim(path, limit)
    return value


@contextmanager
def _locked(entry: Path, *, wait: bool) -> Iterator[None]:
    """Holds the right to write an entry. Without `wait`, raises `TimeoutError` if another job has it."""
    from filelock import FileLock, Timeout

    file = entry.with_suffix(".lock")
    lock = FileLock(file)
    try:
        held = lock.acquire(timeout=3 if wait else 0)
    except Timeout:
        if not wait:
            raise
        log.info("Waiting for another job that is preparing the same thing in %s.", entry.parent)
        held = lock.acquire()
    except OSError as error:
        raise UnwritableCacheError.after(error) from error
    with held:
        try:
            yield
        finally:
            # filelock gives no waiter a deleted file. On Windows this fails, and filelock deletes the file itself.
            with suppress(OSError):
                file.unlink()


def _sweep(ours: Path) -> None:
    """Deletes the drafts and locks that killed jobs left beside an entry whose lock we hold."""
    leftovers = defaultdict(list)
    for path in ours.parent.iterdir():
        if path.suffix in (".lock", ".partial"):
            leftovers[path.name.lstrip(".").partition(".")[0]].append(path)
    for name, paths in leftovers.items():
        lock = nullcontext() if name == ours.name else _locked(ours.with_name(name), wait=False)
        with suppress(OSError, UnwritableCacheError), lock:  # A job that is still at work holds its lock.
            for draft in (path for path in paths if path.suffix == ".partial"):
                remove(draft)


def fingerprint(files: Sequence[Path]) -> str:
    """A hash of the files' names and contents. They are read again only after one of them has changed."""

    def compute() -> str:
        total = hashlib.sha256()
        for file in files:
            with file.open("rb") as stream:
                total.update(os.fsencode(file.name) + b"\0" + hashlib.file_digest(stream, "sha256").digest())
        return total.hexdigest()

    key = [(file.name, file.stat().st_ino, stamp(file)) for file in files]
    try:
        return cached("fingerprints", key, lambda entry: entry.write_text(json.dumps(compute())), read_json)
    except UnwritableCacheError:
        return compute()


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _trim(newest: Path, limit: int) -> None:
    """Other jobs' drafts count, though only finished entries can go."""
    with suppress(OSError):  # Another process is trimming too, or has an entry open on Windows.
        entries = [path for path in newest.parent.iterdir() if "." not in path.name and path != newest]
        used = sum(map(size_on_disk, (newest, *newest.parent.glob(".*.partial"))))
        for path in sorted(entries, key=lambda path: path.stat().st_mtime, reverse=True):
            used += size_on_disk(path)
            if used > limit:
                remove(path)
