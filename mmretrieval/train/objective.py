"""From a whole batch's features to the loss that the recipe asks for."""

import torch
from torch import Tensor

from mmretrieval.train import comparisons
from mmretrieval.train.comparisons import Comparison, Side
from mmretrieval.train.losses import infonce_loss, sigmoid_loss
from mmretrieval.train.pairs import Features
from mmretrieval.train.recipe import Recipe
from mmretrieval.train.triplets import CURRICULUM, triplet_loss

_TEMPERATURE = 0.1
"""Between two pictures or two texts, which the model's own was not learned for."""

Keys = tuple[Tensor, Tensor]
"""Vectors [k, dimension] and their groups [k]."""


def objective(features: Features, recipe: Recipe, step: int, steps: int, keys: Keys | None) -> dict[str, Tensor]:
    """`loss`, and other figures for the log. `keys` stand in for the batch's own vectors, as in `within_groups`."""
    done = (step - 1) / max(steps - 1, 1)
    each = [_figures(comparison, features, recipe, done) for comparison in _compare(features, recipe, keys)]
    figures = {name: torch.stack([one[name] for one in each]).mean() for name in each[0]}
    if recipe.classifies:
        figures["class_loss"] = class_loss = features.class_losses.mean()
        warming = step <= recipe.class_warmup
        figures["loss"] = class_loss if warming else figures["loss"] + recipe.class_weight * class_loss
    return figures


def grouped(features: Features, recipe: Recipe) -> tuple[Side, Tensor]:
    """For pairs of two pictures or two texts: that side, and each vector's group."""
    side = features.sides[recipe.pairs == "texts"]
    return side, features.groups[side.owners]


def _compare(features: Features, recipe: Recipe, keys: Keys | None) -> list[Comparison]:
    if recipe.pairs == "verdicts":
        return comparisons.queries_with_verdicts(*features.sides)
    if recipe.pairs in (None, "captions"):
        return comparisons.pictures_with_captions(*features.sides)
    side, groups = grouped(features, recipe)
    return comparisons.within_groups(side, groups, *(keys or (side.vectors, groups)))


def _figures(comparison: Comparison, features: Features, recipe: Recipe, done: float) -> dict[str, Tensor]:
    """`done` runs from 0 at the first step to 1 at the last."""
    figures = {"spread": comparison.items.detach().var(dim=0, correction=0).sum().sqrt()}
    scale = features.logit_scale.mean()
    if recipe.temperature or recipe.pairs in ("labels", "views", "texts"):
        scale = torch.tensor(1 / (recipe.temperature or _TEMPERATURE))
    if recipe.loss == "infonce":
        return {"loss": infonce_loss(comparison, scale), **figures}
    if recipe.loss == "sigmoid":
        return {"loss": sigmoid_loss(comparison, scale, features.logit_bias.mean()), **figures}
    margins = features.margins[comparison.owners]
    if recipe.final_margin is not None:
        margins = margins * (1 + done * (recipe.final_margin / recipe.margin - 1))
    miner: str = recipe.miner
    if miner == "curriculum":
        miner = CURRICULUM[min(int(done * len(CURRICULUM)), len(CURRICULUM) - 1)]
    loss, active = triplet_loss(comparison, margins, distance=recipe.distance, miner=miner, soft=recipe.soft_margin)
    return {"loss": loss, "active_triplets": active, "margin": margins.mean(), **figures}
