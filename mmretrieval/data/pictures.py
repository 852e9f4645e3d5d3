"""The one way to read a picture: upright, in sRGB, on white, as a person would see it."""

import io
import os
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import cast

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, UnidentifiedImageError

from mmretrieval.data.raw import is_raw, open_raw
from mmretrieval.data.sample import Location, Sample
from mmretrieval.data.storage import read_bytes
from mmretrieval.errors import UnreadableError, reason
from mmretrieval.files import StrPath, absolute

PictureLike = StrPath | bytes | Sample | Image.Image

MAX_PIXELS = 300_000_000
MAX_SIDE = 500_000
# Only raster decoders: Pillow would hand an EPS file to Ghostscript, which runs it.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

pillow_heif.register_heif_opener()
# Pillow warns above this setting and refuses at twice as much. Its default refuses a 200-megapixel phone photo.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
# Photo editors leave megabytes of history in a PNG, which Pillow would refuse.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.", message=".*(EXIF|[Mm]etadata|Truncated File Read|malformed MPO)")

_BAND_PIXELS = 1 << 21
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_picture(source: PictureLike, *, at_least: int | None = None) -> Image.Image:
    """Reads an RGB picture, or raises `UnreadableError`.

    With `at_least`, a large picture may come back smaller, which is much quicker, but its shorter side keeps that
    many pixels. A PIL image given as the source is left unchanged.
    """
    if isinstance(source, str | os.PathLike):
        source = Sample(os.fspath(source), Location(str(absolute(source))))
    elif not isinstance(source, bytes | Sample | Image.Image):
        raise TypeError(f"A picture is a path, a file's bytes or a PIL image, not {type(source).__name__}.")
    name = source.path if isinstance(source, Sample) else "the picture"
    data = read_bytes(source) if isinstance(source, Sample) else source
    try:
        return _as_seen(_open(data, at_least) if isinstance(data, bytes) else data, at_least)
    except Image.DecompressionBombError as error:
        limit = f"{MAX_PIXELS // 10**6} megapixels, or {MAX_SIDE:,} pixels on a side"
        raise UnreadableError(name, f"it has more than the limit of {limit}") from error
    except MemoryError as error:
        raise UnreadableError(name, "there is not enough memory to decode it") from error
    except UnidentifiedImageError as error:
        raise UnreadableError(name, "it is not a picture in a known format") from error
    except Exception as error:  # Decoders raise nearly every kind of exception on damaged files.
        raise UnreadableError(name, reason(error)) from error


def plain_format(data: bytes) -> tuple[str, tuple[int, int]] | None:
    """The format and size of a JPEG, PNG or WebP that looks right even to a reader that just decodes it."""
    with suppress(Exception), Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP")) as image:
        _check_size(image.size)
        coloured = _colour_transform(image.info.get("icc_profile"), image.mode)
        if image.mode in ("RGB", "L") and not (image.has_transparency_data or coloured or _turn(image)):
            return str(image.format), image.size
    return None  # If the file is damaged, `read_picture` says how.


def _open(data: bytes, at_least: int | None) -> Image.Image:
    image = open_raw(data, _check_size) if is_raw(data) else Image.open(io.BytesIO(data), formats=FORMATS)
    _check_size(image.size)
    if at_least:  # A JPEG is then decoded at a fraction of its size, and a HEIC may have a large enough thumbnail.
        image.draft(None, (at_least, at_least))
    return image


def _check_size(size: tuple[int, int]) -> None:
    """Resizing takes memory for each row and column, so a thin strip costs far more than its pixels suggest."""
    if size[0] * size[1] > MAX_PIXELS or max(size) > MAX_SIDE:
        raise Image.DecompressionBombError


def _as_seen(image: Image.Image, at_least: int | None) -> Image.Image:
    image.load()  # Some decoders turn the picture themselves here, and drop the tag.
    turn, profile = _turn(image), image.info.get("icc_profile")
    # Averaging blocks aliases fine stripes and print, so this keeps twice as much as a JPEG decoder has to.
    factor = max(1, min(image.size) // (2 * at_least)) if at_least else 1
    if image.mode not in ("RGB", "L", "CMYK") or image.has_transparency_data:
        image = _flattened(image, factor)
    elif factor > 1:
        image = image.reduce(factor)
    if transform := _colour_transform(profile, image.mode):
        image = transform.apply(image)
    image = image.convert("RGB")
    image.info = {}  # Or reading the result again would apply the tag and the profile twice.
    return image if turn is None else image.transpose(turn)


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _TO_UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError):  # Broken metadata is no reason to lose the picture.
        return None


def _flattened(image: Image.Image, factor: int) -> Image.Image:
    """Opaque, 8 bits deep and `factor` times smaller. Done in bands, because each step makes a copy."""
    white, rows = _white(image), factor * max(1, _BAND_PIXELS // (factor * image.width))
    mode = "L" if Image.getmodebase(image.mode) == "L" and image.mode != "P" else "RGB"
    flat = Image.new(mode, (-(-image.width // factor), -(-image.height // factor)))
    for top in range(0, image.height, rows):
        band = image.crop((0, top, image.width, min(top + rows, image.height)))
        band = _opaque(_eight_bit(band, white) if white else band)
        flat.paste(band.convert(mode).reduce(factor), (0, top // factor))
    return flat


def _white(image: Image.Image) -> float | None:
    """The value of white in deep greys, which Pillow would clip at 255. None for other pictures."""
    if image.mode in ("F", "I"):
        return max(1.0 if image.mode == "F" else 255.0, cast(float, image.getextrema()[1]))
    return 65535 if image.mode.startswith("I;16") else None


def _eight_bit(image: Image.Image, white: float) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


@lru_cache(maxsize=32)
def _colour_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The conversion to sRGB, or None if the profile is missing, broken, or as good as sRGB."""
    if not profile or mode not in ("RGB", "CMYK", "L"):
        return None
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = np.mgrid[0:256:51, 0:256:51, 0:256:51].astype(np.uint8).reshape(3, 1, -1).transpose(1, 2, 0)
    chart = Image.fromarray(colours).convert(mode)
    shift = np.asarray(transform.apply(chart), dtype=int) - np.asarray(chart.convert("RGB"))
    return transform if np.abs(shift).max() > 2 else None
