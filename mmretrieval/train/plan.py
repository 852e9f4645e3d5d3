"""What a run will do, worked out from its recipe and its data before anything is written."""

import hashlib
import math
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from torch.utils._triton import has_triton

from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.sources import Source, read_samples, source_parts, with_labels
from mmretrieval.errors import UserError
from mmretrieval.evaluate.identity import require_identities
from mmretrieval.train.identities import IdentityStream
from mmretrieval.train.recipe import FREE_SETTINGS, Recipe
from mmretrieval.train.selection import held_out_part, training_corpus, validation_samples, with_pairs
from mmretrieval.train.stream import Stream
from mmretrieval.train.team import Team
from mmretrieval.train.validation import Validation, ZeroShot

_ENOUGH_FOR_A_HEAD = 4096
_WORTH_COMPILING = 1_000_000
"""Samples for each process."""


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
        recipe = with_pairs(recipe, parts)
        if zeroshot and recipe.gives_up_text:
            raise UserError("Zero-shot scores need text, which this recipe gives up; leave out --zeroshot-data.")
        if recipe.batch_size * team.size < 2 and recipe.pairs != "verdicts":
            raise UserError("A batch of one has nothing to contrast; raise --batch-size, and lower --micro-batch.")
        corpora = [
            training_corpus(some, recipe, skips) for some in ([[part] for part in parts] if weights else [parts])
        ]
        known = [sample for corpus in corpora for sample in corpus.known]
        _check_margins(recipe, known)
        if val:
            held_out = validation_samples(source_parts(val, urls=True), recipe, skips)
        else:
            held_out = held_out_part(known, recipe, skips)
        if len(held_out) < 2 and recipe.pairs != "verdicts":
            raise UserError("Any model finds the only validation picture, so none can be judged; add more pictures.")
        corpora = [corpus.without(held_out) for corpus in corpora]
        if not all(corpus.size for corpus in corpora):
            raise UserError("A training source has only validation pictures; change --val-data, or leave it out.")
        labelled = with_labels(read_samples(zeroshot.source, skips), skips) if zeroshot else []
        stream = Stream(corpora, weights or [1], recipe.seed, skips, team.rank, team.size)
        if recipe.pairs == "labels":
            stream = _by_identity(stream, recipe)
        return cls(recipe, team, stream, Validation(held_out, recipe, skips, zeroshot, labelled))

    @property
    def samples_a_step(self) -> int:
        return self.recipe.batch_size * self.team.size

    @property
    def steps(self) -> int:
        return self.recipe.max_steps or self._steps_for(self.recipe.epochs)

    @property
    def mine_every(self) -> int:
        """Steps between rounds of offline mining, or 0 for none."""
        return self._steps_for(self.recipe.mine_epochs)

    @property
    def validation_steps(self) -> list[int]:
        return self.validation.schedule(self.steps, self.samples_a_step, self.surveyed_for_head)

    @property
    def surveyed_for_head(self) -> int:
        """How many training pictures a projection head is fitted to. A short run is not kept waiting for many."""
        most = min(_ENOUGH_FOR_A_HEAD, max(2 * self.steps * self.samples_a_step, 256))
        return min(most, self.stream.size) if self.recipe.projection else 0

    @property
    def compiles(self) -> bool:
        """Compiling takes about a minute, which only a long run on CUDA earns back. Triton needs a C compiler."""
        if self.recipe.compile is not None:
            return self.recipe.compile
        device, long = self.team.device, self.steps * self.recipe.batch_size >= _WORTH_COMPILING
        return long and device.type == "cuda" and has_triton() and bool(shutil.which("cc"))

    @property
    def repeats_pixels(self) -> bool:
        """Whether training will show the model the same pixels more than once."""
        surveys = self.recipe.projection or self.recipe.mine_epochs or self.recipe.classifies
        return not self.recipe.augments and bool(surveys or self.steps * self.samples_a_step > 1.5 * self.stream.size)

    @property
    def settings(self) -> dict[str, Any]:
        """What must be the same for one run to carry on another."""
        corpora, validation = self.stream.corpora, self.validation
        shards = [piece for corpus in corpora for piece in corpus.pieces if isinstance(piece, str)]
        known = [self._facts(sample) for corpus in corpora for sample in corpus.known]
        prompts = [validation.zeroshot.labels, validation.zeroshot.templates] if validation.zeroshot else []
        return {
            **self.recipe.model_dump(exclude=FREE_SETTINGS),
            "processes": self.team.size,
            "validation_data": _digest(map(self._facts, validation.samples)),
            "training_data": _digest([*shards, *known]),
            "zeroshot_data": _digest([*prompts, *(sample.path for sample in validation.labelled)]),
        }

    def _steps_for(self, epochs: float) -> int:
        return math.ceil(epochs * self.stream.size / self.samples_a_step)

    def _facts(self, sample: Sample) -> tuple[object, ...]:
        uses_metadata = self.recipe.margins or self.recipe.pairs == "verdicts"
        return sample.path, sample.captions, sample.label, sample.metadata if uses_metadata else None


def _by_identity(stream: Stream, recipe: Recipe) -> IdentityStream:
    require_identities(stream.corpora[0].known, "training data")
    batch_size = recipe.batch_size * stream.ranks
    if batch_size < 3:
        raise UserError(f"A batch of {batch_size} holds no triplet; give --batch-size 4 or more.")
    per_identity = min(recipe.per_identity, max(2, batch_size // 2))
    return IdentityStream(**vars(stream), batch_size=batch_size, per_identity=per_identity, twins=recipe.twins)


def _check_margins(recipe: Recipe, samples: Iterable[Sample]) -> None:
    used = {sample.value(recipe.category_field) for sample in samples} if recipe.margins else set()
    if unknown := sorted(recipe.margins.keys() - used):
        raise UserError(
            f"The recipe has a margin for {unknown[0]!r}, which is no sample's {recipe.category_field}; "
            "correct the name, or set category_field."
        )


def _digest(items: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(items)).encode()).hexdigest()[:12]
