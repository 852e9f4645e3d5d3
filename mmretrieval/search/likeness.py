"""Whether two pictures show the same pixels, though one was resized, compressed again or lightly cropped.

Vectors cannot tell: a model sets a halved copy further from its original than a second shot of the same thing.
"""

import numpy as np
from PIL import Image

from mmretrieval.data.pictures import PictureLike, read_picture

SIDE = 48
_STEPS = ((12, 4), (24, 3))
"""The alignment's sizes, coarse to fine, each with its number of rounds."""
_MOST_SHIFT = 0.25
_NOISE = 0.5
_COLOUR_TOLERANCE = 20


def miniature(picture: PictureLike) -> np.ndarray:
    """uint8 [3, SIDE, SIDE], whatever the picture's shape."""
    small = read_picture(picture, at_least=2 * SIDE).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    return np.asarray(small).transpose(2, 0, 1).copy()


def likeness(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[n] for two stacks of miniatures: 1 if their edges coincide once they are aligned, and 0 if unrelated."""
    grey = [stack.mean(axis=1, dtype=np.float32) for stack in (first, second)]
    warp = _align(*grey)
    a, b = _view(grey[0], warp, 32), _view(grey[1], -warp, 32)
    edges = [np.hstack([np.diff(view, axis=axis).reshape(len(view), -1) for axis in (1, 2)]) for view in (a, b)]
    apart = np.square(edges[0] - edges[1]).mean(axis=1)
    total = np.square(edges[0]).mean(axis=1) + np.square(edges[1]).mean(axis=1) + _NOISE
    tint = _view(first.astype(np.float32), warp[:, None], 12) - _view(second.astype(np.float32), -warp[:, None], 12)
    recoloured = np.quantile(np.abs(tint).max(axis=1), 0.95, axis=(1, 2)) > _COLOUR_TOLERANCE
    return np.where(recoloured, 0, 1 - apart / total)


def _align(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Lucas and Kanade's method. Returns [n, axis, (shift, stretch)], which moves each picture half of the way."""
    warp = np.zeros((len(first), 2, 2), np.float32)
    for size, rounds in _STEPS:
        grid = _grid(size)
        for _ in range(rounds):
            a, b = _view(first, warp, size), _view(second, -warp, size)
            down, right = np.gradient(a + b, grid[1] - grid[0], axis=(1, 2))
            slopes = np.stack([down, down * grid[:, None], right, right * grid], axis=1).reshape(len(a), 4, -1)
            normal = slopes @ slopes.mT + np.eye(4, dtype=np.float32) * size**2
            step = np.linalg.solve(normal, slopes @ (b - a).reshape(len(a), -1, 1))
            warp = np.clip(warp + step.reshape(-1, 2, 2), -_MOST_SHIFT / 2, _MOST_SHIFT / 2)
    return warp


def _grid(size: int) -> np.ndarray:
    """Points across a picture that spans -1 to 1. The rim, which a crop may lack, is left out."""
    return np.linspace(-0.8, 0.8, size, dtype=np.float32)


def _view(pictures: np.ndarray, warp: np.ndarray, size: int) -> np.ndarray:
    """[..., size, size]: the pictures [..., SIDE, SIDE] averaged around the points of the warped grid."""
    points = warp[..., :1] + (1 + warp[..., 1:]) * _grid(size)
    pixels = (np.arange(SIDE, dtype=np.float32) + 0.5) * (2 / SIDE) - 1
    weights = np.maximum(1 - np.abs(points[..., None] - pixels) * (size / 2.4), 0)
    weights /= weights.sum(axis=-1, keepdims=True) + 1e-6
    return weights[..., 0, :, :] @ pictures @ weights[..., 1, :, :].mT
