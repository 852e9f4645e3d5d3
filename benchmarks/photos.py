"""Folders of photos that all differ, made as crops of a few, so that no tool can skip one as a copy."""

import random
from pathlib import Path

from PIL import Image

from mmretrieval.data.parallel import map_ahead
from mmretrieval.data.pictures import read_picture
from mmretrieval.data.sample import Skips
from mmretrieval.data.sources import Source, read_samples

WEB_SIZE = (500, 375)
EIGHT_MEGAPIXELS = (3264, 2448)


def make_photos(source: Source, folder: Path, count: int, size: tuple[int, int]) -> Path:
    """Fills the folder with JPEGs of this size, unless an earlier run has."""
    if len(list(folder.glob("*.jpg"))) == count:
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    originals = [read_picture(sample) for sample in read_samples(source, Skips())[:100]]

    def write(number: int) -> None:
        original, draw = originals[number % len(originals)], random.Random(number).uniform
        width, height = original.size
        box = (draw(0, 0.1) * width, draw(0, 0.1) * height, draw(0.9, 1) * width, draw(0.9, 1) * height)
        original.resize(size, Image.Resampling.BICUBIC, box).save(folder / f"{number:06d}.jpg", quality=90)

    list(map_ahead(write, range(count)))
    return folder
