"""Shrinking pictures with vector instructions. Pillow's resize takes longer than decoding a web-size JPEG does."""

from importlib.util import find_spec

import numpy as np
from PIL import Image

from mmretrieval.models.preprocess import crop_box, fit_picture
from mmretrieval.models.spec import Preprocess

_FILTERS: dict[int, str] = {Image.Resampling.BILINEAR: "bilinear", Image.Resampling.BICUBIC: "catmull_rom"}
_MAX_PIXELS = 1 << 24
"""The resizer works on a copy, which would be large for a panorama."""
_SLACK = 1e-9
"""The resizer refuses a box that ends even a rounding error past the picture's edge."""
_INSTALLED = find_spec("cykooz_resizer") is not None
"""It has no wheel for Linux on ARM, so it is no dependency there."""


def fit_quickly(picture: Image.Image, preprocess: Preprocess) -> np.ndarray:
    """`fit_picture` in a third of the time. The filters are the same, and nearly all pixels too."""
    width, height = preprocess.width, preprocess.height
    whole = (0, 0, *picture.size)
    left, top, right, bottom = crop_box(picture.size, preprocess) if preprocess.fit == "crop" else whole
    shrinks = right - left > width and bottom - top > height and picture.width * picture.height <= _MAX_PIXELS
    if not (_INSTALLED and shrinks and preprocess.resample in _FILTERS and preprocess.fit != "pad"):
        return fit_picture(picture, preprocess)
    from cykooz_resizer import CropBox, FilterType, ImageData, PixelType, ResizeAlg, ResizeOptions, Resizer

    convolution = ResizeAlg.convolution(FilterType[_FILTERS[preprocess.resample]])

    def resize(source: ImageData, rows: int, box: CropBox) -> ImageData:
        target = ImageData(width, rows, PixelType.U8x3)
        Resizer().resize(source, target, ResizeOptions(convolution, crop_box=box))
        return target

    # Across and then down, as Pillow does. Left to itself the resizer takes the other order, and rounds otherwise.
    source = ImageData(*picture.size, PixelType.U8x3, picture.tobytes())
    narrow = resize(source, picture.height, CropBox(left, 0, right - left - _SLACK, picture.height))
    fitted = resize(narrow, height, CropBox(0, top, width, bottom - top - _SLACK))
    return np.frombuffer(fitted.get_buffer(), dtype=np.uint8).reshape(height, width, 3)
