"""Indexed pictures as upright JPEGs that any browser shows, without their metadata."""

import hashlib
import io
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

from mmretrieval.data.pictures import read_picture
from mmretrieval.data.sample import Location, Sample
from mmretrieval.errors import UnreadableError, reason
from mmretrieval.files import stamp

Size = Literal["thumbnail", "large"]

_LONGEST_SIDE: dict[Size, int] = {"thumbnail": 480, "large": 1920}
_THUMBNAILS_KEPT = 2_000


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


def _render(rendition: Rendition) -> bytes:
    side = _LONGEST_SIDE[rendition.size]
    picture = read_picture(Sample(rendition.path, rendition.location), at_least=side * 2 // 3)
    picture.thumbnail((side, side))
    stream = io.BytesIO()
    picture.save(stream, "JPEG", quality=85)
    return stream.getvalue()


# In memory, so that no copy of a private picture outlives the server.
_kept = lru_cache(_THUMBNAILS_KEPT)(_render)
