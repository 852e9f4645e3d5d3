"""From one drawn sample to pixels and captions. It runs in worker processes, so nothing here imports torch."""

import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mmretrieval.data.pictures import read_picture
from mmretrieval.data.sample import Location, Sample
from mmretrieval.data.storage import digest_of, read_bytes
from mmretrieval.encode.model import tokenizable
from mmretrieval.encode.resize import fit_quickly
from mmretrieval.errors import UnreadableError
from mmretrieval.models.spec import Preprocess
from mmretrieval.train.augment import augment
from mmretrieval.train.recipe import Recipe
from mmretrieval.train.twins import Twin, recoloured
from mmretrieval.train.verdicts import pictures_of

if TYPE_CHECKING:
    from mmretrieval.encode.cpu.tokenizer import Tokenizer


class Example(NamedTuple):
    pixels: np.ndarray
    """uint8 [pictures, height, width, 3]"""
    picture_ids: tuple[int, ...]
    """Equal for copies of a file."""
    texts: list[str]
    tokens: np.ndarray | None
    """int64 [texts, context_length], if the worker has a tokenizer."""
    group: int
    """Equal for examples that belong together."""
    margin: float


@dataclass(frozen=True)
class Loader:
    recipe: Recipe
    preprocess: Preprocess
    tokenizer: Path | None = None
    """The folder of one that needs no torch."""

    def __call__(self, job: tuple[Sample, str]) -> Example:
        """A sample and a seed. The same seed gives the same captions and the same crops."""
        (sample, seed), recipe = job, self.recipe
        chance = random.Random(seed)
        texts = tokenizable(self._texts(sample, chance))
        name = sample.label if recipe.pairs == "labels" else "\n".join(sample.captions)
        pixels, ids = [], []
        for shown in self._pictures(sample):
            data = read_bytes(shown)
            try:
                picture = read_picture(data, at_least=self.preprocess.decode_at_least)
            except UnreadableError as error:
                raise UnreadableError(shown.path, error.reason) from error
            if isinstance(shown, Twin):
                picture, name = recoloured(picture, shown)
            for _ in range(2 if recipe.pairs == "views" else 1):
                pixels.append(fit_quickly(augment(picture, recipe, chance), self.preprocess))
                ids.append(id_of(digest_of(data)))
        return Example(
            np.array(pixels, np.uint8).reshape(-1, self.preprocess.height, self.preprocess.width, 3),
            tuple(ids),
            texts,
            _tokenizer(self.tokenizer)(texts) if self.tokenizer and texts else None,
            ids[0] if recipe.pairs == "views" else group_of(str(name)),
            recipe.margins.get(sample.value(recipe.category_field), recipe.margin) if recipe.margins else recipe.margin,
        )

    def _pictures(self, sample: Sample) -> list[Sample]:
        if self.recipe.pairs == "verdicts":
            return [Sample(path, Location(path)) for path in pictures_of(sample)]
        return [] if self.recipe.pairs == "texts" else [sample]

    def _texts(self, sample: Sample, chance: random.Random) -> list[str]:
        if self.recipe.pairs in ("labels", "views"):
            return []
        if self.recipe.pairs == "verdicts":  # Every example has a text, so that all ranks run both towers.
            return [*sample.captions] or [""]
        if not sample.captions:
            raise UnreadableError(sample.path, "it has no caption")
        return chance.sample(sample.captions, min(self.recipe.captions, len(sample.captions)))


def fixed_example(loader: Loader, sample: Sample) -> Example:
    """The same in every run."""
    return loader((sample, sample.key))


def id_of(digest: bytes) -> int:
    return int.from_bytes(digest[:7])


def group_of(name: str) -> int:
    return id_of(digest_of(name.encode(errors="surrogatepass")))


@cache
def _tokenizer(folder: Path) -> "Tokenizer":
    from mmretrieval.encode.cpu.tokenizer import Tokenizer

    tokenizer = Tokenizer(folder)
    tokenizer.settle(always=True)
    return tokenizer
