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
def remote_stamp(url: str) -> str:
    """A string that changes when the file does. The server is asked once, not for every picture."""
    with _reaching(url) as (store, path):
        # Not fsspec's checksum: that covers where a redirect leads, which on a model hub is signed anew each time.
        return str({name: value for name, value in store.info(path).items() if name != "url"})


def download(url: str, target: Path) -> None:
    with _reaching(url) as (store, path):
        store.get_file(path, str(target))


def _options(url: str) -> dict[str, Any]:
    """By default, aiohttp ignores the proxy settings, and ends any download that takes five minutes."""
    if not url.startswith(("http://", "https://")):
        return {}
    from aiohttp import ClientTimeout

    return {"client_kwargs": {"trust_env": True, "timeout": ClientTimeout(total=None, sock_connect=30, sock_read=120)}}


@contextmanager
def _reaching(url: str) -> Iterator[tuple[Any, str]]:
    import fsspec

    try:
        yield fsspec.url_to_fs(url, **_options(url))
    except Exception as error:  # Each driver has its own exceptions.
        cause = reason(error.__cause__ or error)
        raise UserError(f"Cannot fetch {url} ({cause}); check the address and your access to it.") from error
