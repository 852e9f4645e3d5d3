"""The triplet loss with online mining. No list of triplets is ever made, so memory is quadratic in the batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from mmretrieval.train.comparisons import Comparison, row_slices

DISTANCES: dict[str, Callable[[Tensor], Tensor]] = {
    "squared": lambda cosines: 2 - 2 * cosines,
    "euclidean": lambda cosines: (2 - 2 * cosines).clamp(min=1e-12).sqrt(),
    "cosine": lambda cosines: 1 - cosines,
}
"""Between unit vectors."""
CURRICULUM = ("semi-hard", "all", "batch-hard")
"""The miners, from easy to hard."""


class TripletLoss(NamedTuple):
    loss: Tensor
    """The mean over the mined triplets that have a loss, and zero if there are none."""
    active: Tensor
    """The share of all the batch's triplets, mined or not, that violate the margin."""


def triplet_loss(comparison: Comparison, margins: Tensor, *, distance: str, miner: str, soft: bool) -> TripletLoss:
    """max(d(a, p) - d(a, n) + margin, 0), or with `soft` its softplus. `margins` [anchors] gives each anchor's."""
    distances = DISTANCES[distance](comparison.anchors @ comparison.items.T)
    with torch.no_grad():
        negatives, (anchors, items) = comparison.negatives(slice(None)), comparison.positives
        far, near = distances.where(negatives, torch.inf), distances[anchors, items]
        hardest = _hardest(far, near, anchors) if miner == "batch-hard" else None
        # Once the triplets are chosen, the loss's slope along each distance is all that the backward pass needs.
        slopes, total, (mined, active) = torch.zeros_like(distances), near.new_zeros(()), anchors.new_zeros(2)
        for pairs in row_slices(len(anchors), far.shape[1], far.device):
            rows, margin = anchors[pairs], margins[anchors[pairs], None]
            violations = near[pairs, None] + margin - far[rows]  # [pairs, items], and -inf for what is no negative.
            violating = violations > 0
            chosen = negatives[rows] if soft else violating
            if miner == "semi-hard":
                chosen = violating & (violations < margin)
            elif hardest:
                chosen = chosen & hardest[0][pairs, None] & hardest[1][rows]
            pull = violations.sigmoid() * chosen if soft else chosen.to(slopes.dtype)
            slopes.index_add_(0, rows, pull, alpha=-1)
            slopes[rows, items[pairs]] = pull.sum(dim=1)
            total += (softplus(violations) if soft else violations).where(chosen, 0).sum()
            mined += chosen.count_nonzero()
            active += violating.count_nonzero()
        triplets = negatives.count_nonzero(dim=1)[anchors].sum()
    linear = (slopes * distances).sum()
    return TripletLoss((total + (linear - linear.detach())) / mined.clamp(min=1), active / triplets.clamp(min=1))


def _hardest(far: Tensor, near: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """bool [pairs] and [anchors, items]: each anchor's furthest positive, and its nearest negative."""
    furthest = near.new_full((len(far),), -torch.inf).scatter_reduce(0, anchors, near, "amax")
    return near == furthest[anchors], far == far.amin(dim=1, keepdim=True)
