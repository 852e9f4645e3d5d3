"""The models that a run could save: a fresh copy of the start, moved towards the tuned weights."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from mmretrieval.encode.cpu import calibration
from mmretrieval.encode.model import Model
from mmretrieval.encode.torch_towers import TorchImageTower
from mmretrieval.models.additions import Additions
from mmretrieval.models.checkpoint import Checkpoint
from mmretrieval.models.dual_encoder import DualEncoder
from mmretrieval.train.memo import Memo
from mmretrieval.train.recipe import Recipe
from mmretrieval.train.tuning import blend_into

log = logging.getLogger(__name__)

LEAST_AGREEMENT = 0.85
"""The mean cosine between the tuned and the starting vectors of everyday pictures, each taken from their own mean."""
_RETREAT = 0.8


@dataclass(frozen=True)
class Candidate:
    encoder: DualEncoder
    additions: Additions

    @property
    def model(self) -> Model:
        return Model.from_encoder(self.encoder, additions=self.additions)

    @property
    def towers(self) -> Model:
        return Model.from_encoder(self.encoder)

    def adding(self, **additions: Any) -> "Candidate":
        return replace(self, additions=replace(self.additions, **additions))


@dataclass(frozen=True)
class Candidates:
    start: Checkpoint
    recipe: Recipe
    device: torch.device
    memo: Memo | None

    def untuned(self) -> Candidate:
        """The model that the user named."""
        return self._ready(load_start(self.start))

    def at_first_step(self) -> Candidate:
        return self._ready(load_start(self.start, self.recipe))

    def _ready(self, candidate: Candidate) -> Candidate:
        candidate.encoder.to(self.device)
        if self.memo:
            self.memo.attach(candidate.encoder)
        return candidate

    def _blended(self, tuned: Mapping[str, Tensor], share: float) -> Candidate:
        candidate = self.at_first_step()
        blend_into(candidate.encoder, tuned, share)
        return candidate

    def as_trained(self, tuned: Mapping[str, Tensor], head: np.ndarray | None) -> Candidate:
        """With the very vectors that the loss sees."""
        return self._blended(tuned, 1).adding(head=head, answers_text=False)

    def tuned(self, tuned: Mapping[str, Tensor]) -> Candidate:
        """With the recipe's blend, or with less where nothing else keeps the picture tower in step with text."""
        recipe, share = self.recipe, self.recipe.blend
        candidate = self._blended(tuned, share)
        answers_text = candidate.additions.answers_text and not recipe.gives_up_text
        drifts = recipe.pairs in ("labels", "views", "verdicts") and not recipe.from_scratch
        while answers_text and drifts and share > 0.01:
            if (_everyday_vectors(candidate.encoder) * self._before).sum(dim=1).mean() >= LEAST_AGREEMENT:
                break
            share *= _RETREAT
            candidate = self._blended(tuned, share)
        if share < recipe.blend:
            log.info("So that text still finds pictures, the model keeps %.0f%% of the change.", 100 * share)
        return candidate.adding(answers_text=answers_text)

    @cached_property
    def _before(self) -> Tensor:
        return _everyday_vectors(self.untuned().encoder)


def load_start(start: Checkpoint, recipe: Recipe | None = None) -> Candidate:
    """Ready for training. With a `recipe`, a model that is built as OpenAI's are takes the shape that it asks for."""
    encoder: Any = start.load()
    additions = replace(start.additions, threshold=None)
    if start.library == "open_clip":
        from mmretrieval.train.lean_clip import LeanClip
        from mmretrieval.train.reshaping import reshape

        if LeanClip.suits(encoder):
            encoder = LeanClip(encoder)
            if recipe and reshape(encoder, recipe):
                additions = Additions(answers_text=False)  # The old head does not fit the new vectors.
    return Candidate(encoder, additions)


def _everyday_vectors(encoder: DualEncoder) -> Tensor:
    pictures = [picture for some in calibration.pictures(encoder.preprocess) for picture in some]
    vectors = torch.from_numpy(TorchImageTower(encoder, exact=False)(pictures))
    return normalize(vectors - vectors.mean(dim=0), dim=1)  # A shift that all share changes no text's ranking.
