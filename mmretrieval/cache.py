"""Things that are slow to make and can always be made again, kept in the user's cache folder."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

from mmretrieval.errors import UserError, reason
from mmretrieval.files import absolute, remove, size_on_disk, staged, stamp

log = logging.getLogger(__name__)

T = TypeVar("T")

GIB = 1 << 30
_DAMAGE = (OSError, ValueError, LookupError, TypeError)


class ReadOnlyCacheError(UserError):
    """An entry is missing, and cannot be made."""


def cache_folder() -> Path:
    """The folder named by `MMRETRIEVAL_CACHE`, or the platform's usual place."""
    if chosen := os.environ.get("MMRETRIEVAL_CACHE"):
        return absolute(chosen)
    import platformdirs

    return platformdirs.user_cache_path("mmretrieval", appauthor=False)


def entry_path(kind: str, key: object) -> Path:
    """Where the entry for `key` lies. The key's `repr` must cover all that the entry depends on."""
    return cache_folder() / kind / hashlib.sha256(ascii(key).encode()).hexdigest()[:32]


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

    with _locked(path):
        with suppress(*_DAMAGE):  # Another process may have made it while we waited.
            return read(path)
        for stale in (path, *path.parent.glob(f".{path.name}.*")):
            remove(stale)
        with staged(path) as draft:
            write(draft)
        value = read(path)
    if limit is not None:
        _trim(path, limit)
    return value


def _locked(entry: Path) -> AbstractContextManager[object]:
    from filelock import FileLock, Timeout

    lock = FileLock(entry.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=3)
    except Timeout:
        log.info("Waiting for another job that is preparing the same thing in %s.", entry.parent)
        return lock.acquire()
    except OSError as error:
        raise ReadOnlyCacheError(
            f"Cannot write to the cache {cache_folder()} ({reason(error)}); set MMRETRIEVAL_CACHE to another folder."
        ) from error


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
    except ReadOnlyCacheError:
        return compute()


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _trim(newest: Path, limit: int) -> None:
    entries = [path for path in newest.parent.iterdir() if "." not in path.name and path != newest]
    used = size_on_disk(newest)
    with suppress(OSError):  # Another process is trimming too, or has an entry open on Windows.
        for path in sorted(entries, key=lambda path: path.stat().st_mtime, reverse=True):
            used += size_on_disk(path)
            if used > limit:
                remove(path)
