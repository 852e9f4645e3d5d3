"""From a picture to the pixels that a model takes."""

import numpy as np
from PIL import Image

from mmretrieval.models.spec import Preprocess


def fit_picture(picture: Image.Image, preprocess: Preprocess) -> np.ndarray:
    """An RGB picture as uint8 [height, width, 3], resized just as the checkpoint's own library does it."""
    frame = (preprocess.width, preprocess.height)
    match preprocess.fit:
        case "squash":
            fitted = picture.resize(frame, preprocess.resample)
        case "crop":
            # Resizing only the part that is kept gives the same pixels, in bounded memory even for a long panorama.
            fitted = picture.resize(frame, preprocess.resample, box=crop_box(picture.size, preprocess))
        case "pad":
            ratio = max(picture.width / frame[0], picture.height / frame[1])
            width, height = (max(1, round(side / ratio)) for side in picture.size)
            fitted = Image.new("RGB", frame, (preprocess.fill,) * 3)
            corner = ((frame[0] - width) // 2, (frame[1] - height) // 2)
            fitted.paste(picture.resize((width, height), preprocess.resample), corner)
    return np.asarray(fitted)


def crop_box(size: tuple[int, int], preprocess: Preprocess) -> tuple[float, float, float, float]:
    frame = (preprocess.width, preprocess.height)
    if preprocess.short_side:
        resized = [int(preprocess.short_side * side / min(size)) for side in size]
    else:
        ratio = min(size[0] / frame[0], size[1] / frame[1])
        resized = [round(side / ratio) for side in size]

    def span(axis: int) -> tuple[float, float]:
        spare = resized[axis] - frame[axis]
        offset = spare // 2 if preprocess.floor_offset else round(spare / 2)
        scale = size[axis] / resized[axis]
        return max(0, offset * scale), min(size[axis], (offset + frame[axis]) * scale)

    (left, right), (top, bottom) = span(0), span(1)
    return left, top, right, bottom
