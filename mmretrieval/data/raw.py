"""Camera RAW files, seen through the preview that the camera put inside them."""

import io
from collections.abc import Callable
from typing import Any

from PIL import ExifTags, Image

_SIGNATURES = (b"FUJIFILMCCD-RAW", b"IIRO", b"IIRS", b"MMOR", b"IIU\0")  # Fujifilm, Olympus thrice, Panasonic.
_TIFF = (b"II*\0", b"MM\0*")
_SENSOR_DATA = (32803, 34892)  # TIFF's photometric interpretations for a colour filter array, and for linear RAW.
_SMALLEST_PREVIEW = 224
_EXIF_ORIENTATIONS = {0: 1, 1: 2, 2: 4, 3: 3, 4: 5, 5: 8, 6: 6, 7: 7}
"""By LibRaw's `flip`."""


def is_raw(data: bytes) -> bool:
    """Most makers' RAW files are TIFFs, whose first picture, the one that Pillow shows, is a tiny thumbnail."""
    if not data.startswith(_TIFF):
        return data.startswith(_SIGNATURES) or data[4:12] == b"ftypcrx "
    tags, tag = Image.Exif(), ExifTags.Base
    tags.load(data)
    stands_in = tags.get(tag.NewSubfileType, 0) & 1 or tag.ImageWidth not in tags
    return bool(
        data[8:11] == b"CR\2"
        or tag.DNGVersion in tags
        or tags.get(tag.PhotometricInterpretation) in _SENSOR_DATA
        or (stands_in and tag.Make in tags and tag.SubIFDs in tags)
    )


def open_raw(data: bytes, check_size: Callable[[tuple[int, int]], None]) -> Image.Image:
    """The largest preview, tagged with its orientation. If that is just a thumbnail, the sensor's data is developed."""
    try:
        import rawpy
    except ImportError as error:
        raise ValueError('camera RAW needs the extra `raw`; run pip install "mmretrieval[raw]"') from error
    try:
        with rawpy.imread(io.BytesIO(data)) as raw:
            sensor, preview = (raw.sizes.width, raw.sizes.height), _preview(raw)
            if preview is None or min(preview.size) < min(_SMALLEST_PREVIEW, min(sensor) // 4):
                check_size(sensor)
                return Image.fromarray(raw.postprocess(half_size=True, use_camera_wb=True).squeeze())
            if raw.sizes.flip > 0:
                is_upright = (preview.width < preview.height) != (sensor[0] < sensor[1])  # As a few phones store it.
                preview.getexif()[ExifTags.Base.Orientation] = 1 if is_upright else _EXIF_ORIENTATIONS[raw.sizes.flip]
            return preview
    except rawpy.LibRawError as error:
        raise ValueError("it is camera RAW that is damaged, or from a camera that rawpy does not know") from error


def _preview(raw: Any) -> Image.Image | None:
    import rawpy

    try:
        thumbnail = raw.extract_thumb()
    except (rawpy.LibRawNoThumbnailError, rawpy.LibRawUnsupportedThumbnailError):
        return None
    if isinstance(thumbnail.data, bytes):
        return Image.open(io.BytesIO(thumbnail.data), formats=["JPEG"])
    return Image.fromarray(thumbnail.data.squeeze())
