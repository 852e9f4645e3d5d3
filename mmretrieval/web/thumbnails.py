"""Indexed pictures as upright JPEGs that any browser shows, without their metadata."""

import hashlib
import io
import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

from mmretrieval.data.parallel import core_count
from mmretrieval.data.pictures import PictureLike, read_picture
from mmretrieval.data.sample import Location, Sample
from mmretrieval.errors import UnreadableError, reason
from mmretrieval.files import stamp

Size = Literal["thumbnail", "large"]

# The shorter side that decoding keeps, and the longest that is served. At 300, an 8-megapixel JPEG is decoded at an
# eighth of its size and needs no resizing, which halves the time.
_SIDES: dict[Size, tuple[int, int]] = {"thumbnail": (300, 512), "large": (1200, 2048)}
_THUMBNAILS_KEPT = 2_000

decoding = threading.BoundedSemaphore(core_count())
"""A decoded picture can take a gigabyte, and more of them at once than there are cores gains nothing."""


@dataclass(frozen=True)
class Rendition:
    """One state of one picture at one size, so a changed file is never served from a cache."""

    path: str
    location: Location
    stamp: str
    size: Size

    @classmethod
    def of(cls, sample: Sample, size: Size) -> Self:
        try:
            return cls(sample.path, sample.location, stamp(sample.location.file), size)
        except OSError as error:
            raise UnreadableError(sample.path, reason(error)) from error

    @property
    def etag(self) -> str:
        return f'"{hashlib.sha256(ascii(self).encode()).hexdigest()[:32]}"'

    def jpeg(self) -> bytes:
        return _kept(self) if self.size == "thumbnail" else _render(self)


def as_jpeg(source: PictureLike, size: Size) -> bytes:
    at_least, at_most = _SIDES[size]
    with decoding:
        picture = read_picture(source, at_least=at_least)
        picture.thumbnail((at_most, at_most))
    stream = io.BytesIO()
    picture.save(stream, "JPEG", quality=85)
    return stream.getvalue()


def _render(rendition: Rendition) -> bytes:
    return as_jpeg(Sample(rendition.path, rendition.location), rendition.size)


# In memory, so that no copy of a private picture outlives the server.
_kept = lru_cache(_THUMBNAILS_KEPT)(_render)
