"""From pictures to a tower's pixels, ahead of the model and on all cores."""

import os
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from PIL import Image

from mmretrieval.data.parallel import attempt, core_count, map_ahead
from mmretrieval.data.pictures import PictureLike, read_picture
from mmretrieval.data.sample import Sample
from mmretrieval.data.workers import map_in_workers
from mmretrieval.encode.resize import fit_quickly
from mmretrieval.encode.towers import ImageTower
from mmretrieval.errors import UnreadableError
from mmretrieval.models.preprocess import fit_picture
from mmretrieval.models.spec import Preprocess

_FEW = 64
_LARGEST_CHUNK = 32


def worth_workers(pictures: list[PictureLike]) -> bool:
    """A query would take longer to send than to decode, and a PIL image loses its open file on the way."""
    return len(pictures) > _FEW and not any(isinstance(picture, Image.Image) for picture in pictures)


def load_pixels(
    pictures: Iterable[PictureLike], preprocess: Preprocess, tower: ImageTower, total: int | None, *, in_workers: bool
) -> Iterator[np.ndarray | UnreadableError]:
    """uint8 [height, width, 3] for each of the pictures, which number `total` if that is known."""
    load = partial(_load, preprocess, tower.decode_at_least)
    if not in_workers:
        return map_ahead(partial(attempt, load), pictures)
    chunk = min(_LARGEST_CHUNK, tower.batch_size, -(-total // core_count()) if total else _LARGEST_CHUNK)
    return map_in_workers(load, pictures, chunk=chunk, ahead=2 * tower.batch_size, name=_name)


def _load(preprocess: Preprocess, at_least: int | None, picture: PictureLike) -> np.ndarray:
    """A tower that wants pictures decoded whole is the exact one, which also wants its library's own resizing."""
    fit = fit_quickly if at_least else fit_picture
    return fit(read_picture(picture, at_least=at_least), preprocess)


def _name(picture: PictureLike) -> str:
    if isinstance(picture, Sample):
        return picture.path
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else "the picture"
