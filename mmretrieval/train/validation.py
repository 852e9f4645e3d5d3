"""Judging a model while it trains."""

import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from mmretrieval.data.parallel import map_readable
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.sources import Source
from mmretrieval.data.split import hold_out
from mmretrieval.data.storage import content_digest
from mmretrieval.encode.model import Model
from mmretrieval.evaluate.metrics import first_match_ranks, retrieval_recalls
from mmretrieval.evaluate.tasks import encode_captioned, zeroshot_scores
from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.train.notices import without_warnings

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 1000
MAX_VALIDATIONS = 10
_TRAINED_PER_VALIDATED = 3
"""A training sample costs about three validation samples, so validation takes about a tenth of a run."""
_QUERIES, _HITS = 6, 5


@dataclass(frozen=True)
class ZeroShot:
    """Labelled pictures from outside the training data, on which to measure what tuning makes the model forget."""

    source: Source
    labels: Sequence[str]
    templates: Sequence[str] | None = None


@dataclass(frozen=True)
class Verdict:
    step: int
    scores: dict[str, float]
    merit: float
    """The mean of the recalls, by which the best model is chosen. -1 if the vectors are not finite."""
    queries: list[dict[str, Any]]
    """A few captions, the same each time: `text`, its `picture`'s path and `rank`, and the paths of the top `hits`."""

    def __str__(self) -> str:
        scores = self.scores
        zeroshot = f"; zero-shot accuracy {scores['acc1']:.1%}" if "acc1" in scores else ""
        return (
            f"recall@1 {scores['image_retrieval_recall@1']:.1%} from text to picture, "
            f"{scores['text_retrieval_recall@1']:.1%} from picture to text{zeroshot}."
        )


def best_of(verdicts: Sequence[Verdict]) -> Verdict:
    """A tie goes to the later one: a small validation set often scores the same, and training has moved on."""
    return max(verdicts, key=lambda verdict: (round(verdict.merit, 9), verdict.step))


def choose_held_out(samples: Sequence[Sample], seed: int, skips: Skips) -> list[Sample]:
    pool = random.Random(seed).sample(samples, min(len(samples), round(MAX_HELD_OUT / HELD_OUT_SHARE)))
    return hold_out(pool, HELD_OUT_SHARE, seed, skips)[1]


@dataclass(frozen=True)
class Validation:
    samples: Sequence[Sample]
    skips: Skips
    zeroshot: ZeroShot | None = None
    labelled: Sequence[Sample] = field(default_factory=list)
    """The samples of `zeroshot`."""

    def digests(self) -> set[bytes]:
        """By these, copies of the validation pictures are kept out of training."""
        return {digest for _, digest in map_readable(content_digest, self.samples, self.skips)}

    def schedule(self, steps: int, samples_a_step: int, every: int | None) -> list[int]:
        """The steps after which to validate, from 0 to the last."""
        if every:
            return [*range(0, steps, every), steps]
        affordable = steps * samples_a_step // (_TRAINED_PER_VALIDATED * (len(self.samples) + len(self.labelled)))
        times = max(1, min(affordable, MAX_VALIDATIONS, steps))
        return [steps * turn // times for turn in range(times + 1)]

    def judge(self, encoder: DualEncoder, step: int) -> Verdict:
        model, skips = Model.from_encoder(encoder), self.skips
        with without_warnings("mmretrieval.encode") if step else nullcontext():  # The same each time.
            kept, images, texts, owners = encode_captioned(model, self.samples, skips)
        scores = retrieval_recalls(images, texts, owners)
        merit = fmean(scores.values()) if np.isfinite(images).all() and np.isfinite(texts).all() else -1.0
        if self.zeroshot:
            scores |= zeroshot_scores(model, self.labelled, self.zeroshot.labels, self.zeroshot.templates, skips)
        return Verdict(
            step, scores, merit, _example_queries(kept, images, texts[np.unique(owners, return_index=True)[1]])
        )


def _example_queries(samples: list[Sample], images: np.ndarray, texts: np.ndarray) -> list[dict[str, Any]]:
    """`texts` [n, dimension] are the samples' first captions. The examples are drawn blind, not picked to flatter."""
    rows = np.array(random.Random(0).sample(range(len(samples)), min(_QUERIES, len(samples))))
    ranks = first_match_ranks(texts[rows], rows, images, np.arange(len(samples)))
    hits = np.argsort(-texts[rows] @ images.T, axis=1, kind="stable")[:, :_HITS]
    return [
        {
            "text": samples[row].captions[0],
            "picture": samples[row].path,
            "rank": int(rank) + 1,
            "hits": [samples[hit].path for hit in found],
        }
        for row, rank, found in zip(rows, ranks, hits, strict=True)
    ]
