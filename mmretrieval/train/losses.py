"""Contrastive losses, computed a few rows at a time so that memory grows with the batch and not with its square."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

from mmretrieval.train.comparisons import Comparison, row_slices

_IGNORED = -1e4  # Finite, so that a row with no negatives has a gradient of zero and not of NaN.


def infonce_loss(comparison: Comparison, logit_scale: Tensor) -> Tensor:
    """Each true pair against its anchor's negatives. CLIP's loss is the mean of this in both directions."""
    negatives = _over_negatives(comparison, logit_scale, lambda logits: logits.logsumexp(dim=1))
    terms = softplus(negatives[comparison.positives[0]] - logit_scale * _positive_cosines(comparison))
    return terms.sum() / max(len(terms), 1)


def sigmoid_loss(comparison: Comparison, logit_scale: Tensor, logit_bias: Tensor) -> Tensor:
    """SigLIP's loss: each anchor and item is judged a pair or not, on its own."""
    negatives = _over_negatives(comparison, logit_scale, lambda logits: softplus(logits + logit_bias).sum(dim=1))
    positives = softplus(-logit_scale * _positive_cosines(comparison) - logit_bias)
    return (positives.sum() + negatives.sum()) / len(positives)


def _positive_cosines(comparison: Comparison) -> Tensor:
    anchors, items = comparison.positives
    return (comparison.anchors.index_select(0, anchors) * comparison.items.index_select(0, items)).sum(dim=1)


def _over_negatives(comparison: Comparison, logit_scale: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Reduces each anchor's logits [items] to one number, with all but its negatives left out."""
    scaled, items = comparison.anchors * logit_scale, comparison.items

    def some_rows(rows: slice) -> Tensor:
        return reduce((scaled[rows] @ items.T).where(comparison.negatives(rows), _IGNORED))

    pieces = row_slices(len(scaled), len(items), items.device)
    return torch.cat([checkpoint(some_rows, rows, use_reentrant=False, preserve_rng_state=False) for rows in pieces])
