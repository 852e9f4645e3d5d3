"""From drawn samples to pixels and tokens."""

import math
import random
import threading
from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
from PIL import Image

from mmretrieval.data.parallel import attempt, batched, map_ahead
from mmretrieval.data.pictures import read_picture
from mmretrieval.data.sample import Sample
from mmretrieval.data.storage import digest_of, read_bytes
from mmretrieval.encode.model import tokenizable
from mmretrieval.errors import UnreadableError, UserError
from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.models.preprocess import fit_picture
from mmretrieval.train.recipe import Recipe
from mmretrieval.train.stream import Draw, Position, Stream

_DRAWS_A_TASK = 32
_MAX_MISSES = 10_000


class Example(NamedTuple):
    pixels: np.ndarray
    """uint8 [height, width, 3]"""
    tokens: np.ndarray
    """int64 [captions, context_length]"""
    digest: bytes
    """Of the picture's file."""


@dataclass(frozen=True)
class Loader:
    encoder: DualEncoder
    recipe: Recipe
    _tokenizing: threading.Lock = field(default_factory=threading.Lock)  # transformers' tokenizers are not reentrant.

    def load(self, sample: Sample, seed: str) -> Example:
        """The same seed gives the same captions and the same crop."""
        if not sample.captions:
            raise UnreadableError(sample.path, "it has no caption")
        chance, preprocess = random.Random(seed), self.encoder.preprocess
        data = read_bytes(sample)
        try:
            picture = read_picture(data, at_least=preprocess.decode_at_least)
        except UnreadableError as error:
            raise UnreadableError(sample.path, error.reason) from error
        if self.recipe.crop_scale < 1:
            picture = _random_crop(picture, self.recipe.crop_scale, chance)
        captions = chance.sample(sample.captions, min(self.recipe.captions, len(sample.captions)))
        with self._tokenizing:
            tokens = self.encoder.tokenize(tokenizable(captions))
        return Example(fit_picture(picture, preprocess), tokens, digest_of(data))

    def examples(
        self, stream: Stream, position: Position | None, held_out: Collection[bytes]
    ) -> Generator[tuple[Example, Position], None, None]:
        """The stream's usable examples, in order, loaded ahead by threads. `held_out` are digests never to yield."""

        def load(draw: Draw) -> Example:
            example = self.load(draw.sample, draw.seed)
            if example.digest in held_out:
                raise UnreadableError(draw.sample.path, "it is a copy of a validation picture")
            return example

        def load_all(draws: list[Draw]) -> list[tuple[Draw, Example | UnreadableError]]:
            return [(draw, attempt(load, draw)) for draw in draws]

        tasks, misses = batched(stream.draws(position), _DRAWS_A_TASK), 0
        workers = 1 if self.recipe.workers == 0 else self.recipe.workers
        for draw, result in chain.from_iterable(map_ahead(load_all, tasks, workers)):
            if isinstance(result, Example):
                misses = 0
                yield result, draw.position
                continue
            stream.skips.add_error(result)
            misses += 1
            if misses > min(20 * stream.size, _MAX_MISSES):
                raise UserError(f"No training picture can be used (the last: {result.reason}); check --train-data.")


def _random_crop(picture: Image.Image, least_area: float, chance: random.Random) -> Image.Image:
    side = math.sqrt(chance.uniform(least_area, 1))
    width, height = (math.ceil(side * length) for length in picture.size)
    left, top = chance.randint(0, picture.width - width), chance.randint(0, picture.height - height)
    return picture.crop((left, top, left + width, top + height))
