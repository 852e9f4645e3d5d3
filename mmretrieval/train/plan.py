"""What a run will do, worked out from its recipe and its data before anything is written."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from mmretrieval.data.sample import Skips
from mmretrieval.data.sources import Source, read_samples, source_parts, with_labels
from mmretrieval.errors import UserError
from mmretrieval.train.corpus import Corpus
from mmretrieval.train.recipe import FREE_SETTINGS, Recipe
from mmretrieval.train.stream import Stream
from mmretrieval.train.team import Team
from mmretrieval.train.validation import Validation, ZeroShot, choose_held_out


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    team: Team
    stream: Stream
    validation: Validation

    @classmethod
    def make(cls, recipe: Recipe, team: Team, train: Source, val: Source | None, zeroshot: ZeroShot | None) -> Self:
        skips = Skips()
        parts, weights = source_parts(train, urls=True), recipe.train_weights
        if weights and len(weights) != len(parts):
            raise UserError(f"There are {len(weights)} weights for {len(parts)} training sources; give one for each.")
        corpora = [Corpus.open(group, skips) for group in ([[part] for part in parts] if weights else [parts])]
        if val:
            held_out = Corpus.open(source_parts(val, urls=True), skips, whole=True).known
        else:
            held_out = choose_held_out([sample for corpus in corpora for sample in corpus.known], recipe.seed, skips)
        corpora = [corpus.without(held_out) for corpus in corpora]
        if not all(corpus.size for corpus in corpora):
            raise UserError("A training source has only validation pictures; change --val-data, or leave it out.")
        labelled = with_labels(read_samples(zeroshot.source, skips), skips) if zeroshot else []
        stream = Stream(corpora, weights or [1], recipe.seed, skips, team.rank, team.size)
        return cls(recipe, team, stream, Validation(held_out, skips, zeroshot, labelled))

    @property
    def samples_a_step(self) -> int:
        return self.recipe.batch_size * self.team.size

    @property
    def steps(self) -> int:
        return self.recipe.max_steps or math.ceil(self.recipe.epochs * self.stream.size / self.samples_a_step)

    @property
    def validation_steps(self) -> list[int]:
        return self.validation.schedule(self.steps, self.samples_a_step, self.recipe.val_every)

    @property
    def settings(self) -> dict[str, Any]:
        """What must be the same for one run to carry on another."""
        corpora, validation = self.stream.corpora, self.validation
        shards = [piece for corpus in corpora for piece in corpus.pieces if isinstance(piece, str)]
        known = [(sample.path, sample.captions) for corpus in corpora for sample in corpus.known]
        prompts = [validation.zeroshot.labels, validation.zeroshot.templates] if validation.zeroshot else []
        return {
            **self.recipe.model_dump(exclude=FREE_SETTINGS),
            "processes": self.team.size,
            "validation_data": _digest((sample.path, sample.captions) for sample in validation.samples),
            "training_data": _digest([*shards, *known]),
            "zeroshot_data": _digest([*prompts, *(sample.path for sample in validation.labelled)]),
        }


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(items)).encode()).hexdigest()[:12]
