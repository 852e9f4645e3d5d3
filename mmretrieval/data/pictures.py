"""The one way to read a picture: upright, in sRGB, on white, as a person would see it."""

import io
import os
import warnings
from functools import lru_cache

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from mmretrieval.data.sample import Location, Sample
from mmretrieval.data.storage import read_bytes
from mmretrieval.errors import UnreadableError, reason
from mmretrieval.files import StrPath, absolute

PictureLike = StrPath | bytes | Sample | Image.Image

MAX_PIXELS = 300_000_000
# Only raster decoders: Pillow would hand an EPS file to Ghostscript, which runs it.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

pillow_heif.register_heif_opener()
# Pillow warns above this setting and refuses at twice as much. Its default refuses a 200-megapixel phone photo.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
warnings.filterwarnings("ignore", module=r"PIL\.", message=".*(EXIF|[Mm]etadata|Truncated File Read|malformed MPO)")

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
        raise UnreadableError(name, f"it has more than the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except UnidentifiedImageError as error:
        raise UnreadableError(name, "it is not a picture in a known format") from error
    except Exception as error:  # Decoders raise nearly every kind of exception on damaged files.
        raise UnreadableError(name, reason(error)) from error


def plain_format(data: bytes) -> tuple[str, tuple[int, int]] | None:
    """The format and size of a readable file that looks right even to a reader that just decodes it."""
    with _open(data, None) as image:
        coloured = _colour_transform(image.info.get("icc_profile"), image.mode)
        plain = image.mode in ("RGB", "L") and not (image.has_transparency_data or coloured or _turn(image))
        return (str(image.format), image.size) if plain else None


def _open(data: bytes, at_least: int | None) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if at_least and image.format in ("JPEG", "MPO"):
        image.draft(None, (at_least, at_least))
    return image


def _as_seen(image: Image.Image, at_least: int | None) -> Image.Image:
    image.load()  # Some decoders turn the picture themselves here, and drop the tag.
    turn, profile = _turn(image), image.info.get("icc_profile")
    image = _opaque(_eight_bit(image))
    # Averaging blocks aliases fine stripes and print, so this keeps twice as much as a JPEG decoder has to.
    if at_least and (factor := min(image.size) // (2 * at_least)) > 1:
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


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales deep greys, which Pillow would clip to white."""
    if image.mode[0] not in "IF":
        return image
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white = max({"F": 1, "I": 255}.get(image.mode, 65535), values.max())
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray(np.rint(values.clip(0) * (255 / white)).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB") if image.mode in ("P", "1") else image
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
