"""When a picture was taken."""

import io
from contextlib import suppress
from datetime import datetime

from mmretrieval.data.sample import Sample
from mmretrieval.data.storage import digest_of, read_bytes


def identify(sample: Sample) -> tuple[bytes, str | None]:
    """A picture's digest and date, from one reading of its file."""
    data = read_bytes(sample)
    return digest_of(data), stated_date(sample) or date_taken(data)


def stated_date(sample: Sample) -> str | None:
    """The field `taken` of a table or shard, which can date a scan, or a picture that has lost its EXIF."""
    return as_date_time(sample.value("taken")) if sample.metadata else None


def date_taken(data: bytes) -> str | None:
    """The camera's local time as `2019-06-30T14:05:00`, from the EXIF of a picture's file."""
    from PIL import ExifTags, Image

    from mmretrieval.data.pictures import FORMATS

    # Parsers raise nearly every kind of exception on broken metadata, which is no reason to lose the picture.
    with suppress(Exception), Image.open(io.BytesIO(data), formats=FORMATS) as image:
        exif = Image.Image.getexif(image)  # PNG's own method would decode the whole picture.
        camera = exif.get_ifd(ExifTags.IFD.Exif)
        times = (
            camera.get(ExifTags.Base.DateTimeOriginal),
            camera.get(ExifTags.Base.DateTimeDigitized),
            exif.get(ExifTags.Base.DateTime),
        )
        return next(filter(None, map(as_date_time, times)), None)
    return None


def as_date_time(value: object) -> str | None:
    """An EXIF or ISO date in the catalogue's form. A camera whose clock was never set writes zeros."""
    text = str(value).strip("\0 ")[:19]
    if text[4:5] not in ("-", ":", "/"):
        return None
    try:
        return datetime.fromisoformat(text.replace(text[4], "-", 2)).isoformat()[:19]
    except ValueError:
        return None
