"""Random access to the bytes of pictures, loose or inside shards."""

import gzip
import hashlib
import shutil
import zlib
from collections.abc import Callable
from functools import partial
from io import BufferedReader
from pathlib import Path
from typing import BinaryIO

from mmretrieval.cache import GIB, cached
from mmretrieval.data.remote import download, is_remote, remote_stamp
from mmretrieval.data.sample import Sample
from mmretrieval.errors import UnreadableError, UserError, reason
from mmretrieval.files import stamp

MAX_PICTURE_BYTES = GIB
SPOOL_LIMIT = 20 * GIB
_GZIP_MAGIC = b"\x1f\x8b"


class DamagedShardError(UserError):
    """A shard that does not reach its proper end. It stops a job, because nobody can say what is missing."""

    def __init__(self, shard: str, cause: str) -> None:
        super().__init__(shard, cause)

    def __str__(self) -> str:
        return "The shard {} is cut off or damaged ({}); copy it again, or leave it out.".format(*self.args)


def shard_state(shard: str) -> tuple[str, str]:
    """A key that changes when the shard does."""
    return shard, remote_stamp(shard) if is_remote(shard) else stamp(shard)


def open_shard(shard: str) -> BinaryIO:
    """The shard as a seekable tar. A remote one is fetched into the cache first, and a gzipped one unpacked there."""
    key = shard_state(shard)
    file = _spooled(key, partial(download, shard)) if is_remote(shard) else Path(shard).open("rb")  # noqa: SIM115
    if file.peek(2)[:2] != _GZIP_MAGIC:
        return file

    def unpack(spool: Path) -> None:
        try:
            with gzip.open(file) as packed, spool.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise DamagedShardError(shard, reason(error)) from error

    with file:
        return _spooled((key, "unpacked"), unpack)


def _spooled(key: object, write: Callable[[Path], None]) -> BufferedReader:
    return cached("shards", key, write, lambda spool: spool.open("rb"), limit=SPOOL_LIMIT)


def read_bytes(sample: Sample) -> bytes:
    """The picture's file, still encoded."""
    file, offset, size = sample.location
    try:
        size = Path(file).stat().st_size if size is None else size
        if size > MAX_PICTURE_BYTES:
            raise UnreadableError(sample.path, f"it is larger than the limit of {MAX_PICTURE_BYTES // GIB} GiB")
        if not size:  # Pipes and devices, which would block, have no size either.
            raise UnreadableError(sample.path, "the file is empty")
        with Path(file).open("rb") if offset is None else open_shard(file) as stream:
            stream.seek(offset or 0)
            return stream.read(size)
    except (OSError, ValueError) as error:  # ValueError: a NUL in the path.
        raise UnreadableError(sample.path, reason(error)) from error


def content_digest(sample: Sample) -> bytes:
    """Sixteen bytes that are the same for copies of a file, wherever they are stored."""
    return digest_of(read_bytes(sample))


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]
