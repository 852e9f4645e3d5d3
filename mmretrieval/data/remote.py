"""Shards behind a URL: HTTP, or any object store that fsspec has a driver for."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from mmretrieval.errors import UserError, reason


def is_remote(name: str) -> bool:
    return "://" in name


def glob_remote(pattern: str) -> list[str]:
    """The URLs that match a pattern with `*` in it. A URL without one is not looked up."""
    if "*" not in pattern:
        return [pattern]
    with _reaching(pattern) as (store, path):
        return sorted(map(store.unstrip_protocol, store.glob(path)))


@lru_cache(maxsize=4096)
def remote_stamp(url: str) -> int:
    """A number that changes when the file does. The server is asked once, not for every picture."""
    with _reaching(url) as (store, path):
        return store.checksum(path)


def download(url: str, target: Path) -> None:
    with _reaching(url) as (store, path):
        store.get_file(path, str(target))


@contextmanager
def _reaching(url: str) -> Iterator[tuple[Any, str]]:
    import fsspec

    try:
        yield fsspec.url_to_fs(url)
    except Exception as error:  # Each driver has its own exceptions.
        cause = reason(error.__cause__ or error)
        raise UserError(f"Cannot fetch {url} ({cause}); check the address and your access to it.") from error
