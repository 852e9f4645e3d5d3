"""Judging a model while it trains."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from mmretrieval.data.parallel import map_readable
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.sources import Source
from mmretrieval.data.storage import content_digest
from mmretrieval.encode.model import Model
from mmretrieval.evaluate.tasks import zeroshot_scores
from mmretrieval.train.examples import id_of
from mmretrieval.train.judges import Verdict, judge
from mmretrieval.train.notices import without_warnings
from mmretrieval.train.recipe import Recipe

MAX_VALIDATIONS = 10
_TRAINED_PER_VALIDATED = 3
"""A training sample costs about three validation samples, so validation takes about a tenth of a run."""


@dataclass(frozen=True)
class ZeroShot:
    """Labelled pictures from outside the training data, on which to measure what tuning makes the model forget."""

    source: Source
    labels: Sequence[str]
    templates: Sequence[str] | None = None


def best_of(verdicts: Sequence[Verdict]) -> Verdict:
    """A tie goes to the later one: a small validation set often scores the same, and training has moved on."""
    return max(verdicts, key=lambda verdict: (round(verdict.merit, 9), verdict.step))


@dataclass(frozen=True)
class Validation:
    samples: Sequence[Sample]
    recipe: Recipe
    skips: Skips
    zeroshot: ZeroShot | None = None
    labelled: Sequence[Sample] = field(default_factory=list)
    """The samples of `zeroshot`."""

    def picture_ids(self) -> set[int]:
        """By these, copies of the validation pictures are kept out of training.

        Not from a table of triplets, where the picture that is good for one query is rightly bad for another.
        """
        samples = [] if self.recipe.pairs == "verdicts" else self.samples
        return {id_of(digest) for _, digest in map_readable(content_digest, samples, self.skips)}

    def schedule(self, steps: int, samples_a_step: int, surveyed: int = 0) -> list[int]:
        """The steps after which to validate, from 0 to the last. Each time, `surveyed` pictures are embedded too."""
        if every := self.recipe.val_every:
            return [*range(0, steps, every), steps]
        embedded = len(self.samples) + len(self.labelled) + surveyed
        affordable = steps * samples_a_step // (_TRAINED_PER_VALIDATED * embedded)
        times = max(1, min(affordable, MAX_VALIDATIONS, steps))
        return [steps * turn // times for turn in range(times + 1)]

    def judge(self, model: Model, step: int) -> Verdict:
        with without_warnings("mmretrieval.encode") if step else nullcontext():  # The same each time.
            verdict = judge(model, self.samples, self.recipe, self.skips)
        scores = verdict.scores
        if asked := self.zeroshot:
            scores = scores | zeroshot_scores(model, self.labelled, asked.labels, asked.templates, self.skips)
        return replace(verdict, scores=scores, step=step)
