"""Noticing that a run has gone wrong for good."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmretrieval.train.recipe import Recipe

PATIENCE = 5
_COLLAPSED_SHARE, _COLLAPSED_SPREAD = 0.1, 1e-3


@dataclass
class Watch:
    failures: int = 0
    """Steps in a row that were not finite."""
    first_spread: float | None = None
    huddled: int = 0
    """Steps in a row in which the vectors lay almost on one point."""

    def trouble(self, figures: Mapping[str, Any], recipe: Recipe) -> tuple[str, str] | None:
        """Takes in a step's figures. Returns the symptom and its remedy, if training should stop."""
        self.failures = self.failures + 1 if figures.get("skipped") else 0
        if self.failures >= PATIENCE:
            return f"The loss or its gradients were not finite in {PATIENCE} steps in a row", against_overflow(recipe)
        # A contrastive loss pushes huddled vectors apart again, but the triplet loss comes to rest at its margin.
        if recipe.loss != "triplet" or self.failures:
            return None
        spread = figures["spread"]
        first = self.first_spread = self.first_spread or spread
        self.huddled = self.huddled + 1 if spread < max(_COLLAPSED_SHARE * first, _COLLAPSED_SPREAD) else 0
        if self.huddled < PATIENCE:
            return None
        symptom = f"The vectors have collapsed onto one point (their spread fell from {first:.2g} to {spread:.2g})"
        if recipe.miner in ("batch-hard", "curriculum") and recipe.lr <= 1e-3:
            return f"{symptom}, likely because the hardest triplets are too hard or mislabelled", "--miner semi-hard"
        return f"{symptom}, likely because the learning rate is too high", "a lower --lr"


def against_overflow(recipe: Recipe) -> str:
    return "a lower --lr" + ("" if recipe.precision == "fp32" else " or --precision fp32")
