"""Invented identities: a real one's pictures in other colours.

A few dozen identities are soon learned by heart. Each twin is new, and differs from its original in colour alone.
"""

import math
import random
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageChops, ImageStat

from mmretrieval.data.sample import Sample

_LEAST_TURN = 25
"""Degrees of hue. Lamps and cameras turn it by less."""
_LEAST_CHANGE = 1
"""Levels out of 255, as the mean over a picture."""


@dataclass(frozen=True, slots=True)
class Twin(Sample):
    turn: float = 0.0
    """Degrees of hue from the original."""


def twin_of(pictures: Iterable[Sample], chance: random.Random) -> list[Sample]:
    turn = chance.uniform(_LEAST_TURN, 360 - _LEAST_TURN)
    return [Twin(one.path, one.location, one.captions, one.label, one.metadata, turn) for one in pictures]


def recoloured(picture: Image.Image, twin: Twin) -> tuple[Image.Image, str | None]:
    """The twin's picture and its identity. One with next to no colour still shows the original."""
    turned = turn_hue(picture, twin.turn)
    differs = max(ImageStat.Stat(ImageChops.difference(picture, turned)).mean) >= _LEAST_CHANGE
    return turned, f"{twin.label}\0{twin.turn}" if differs else twin.label


def turn_hue(picture: Image.Image, degrees: float) -> Image.Image:
    """Rotates the colours about the line of greys."""
    grey, across = np.full((3, 3), 1 / 3), np.cross(np.eye(3), np.ones(3)) / math.sqrt(3)
    angle = math.radians(degrees)
    rotation = grey + math.cos(angle) * (np.eye(3) - grey) + math.sin(angle) * across
    return picture.convert("RGB", tuple(np.pad(rotation, [(0, 0), (0, 1)]).flat))
