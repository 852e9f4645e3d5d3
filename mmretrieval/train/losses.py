"""Contrastive losses, computed a few rows at a time so that memory grows with the batch and not with its square."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

SCORES_AT_ONCE = 1 << 20
"""On a CPU. A GPU needs larger pieces to stay busy."""
_IGNORED = -1e4  # Finite, so that a row with no negatives has a gradient of zero and not of NaN.


class Features(NamedTuple):
    """A batch of n pictures and their t captions. The features of two batches join field by field."""

    images: Tensor
    """Unit vectors [n, dimension]."""
    texts: Tensor
    """Unit vectors [t, dimension]: the first picture's captions, then the second's, and so on."""
    caption_counts: Tensor
    """[n]"""
    image_ids: Tensor
    """[n], equal for copies of a picture."""
    text_ids: Tensor
    """[t], equal for copies of a caption."""
    logit_scale: Tensor
    """The inverse temperature, once for each batch that was joined. `logit_bias` likewise."""
    logit_bias: Tensor


class _Side(NamedTuple):
    """The pictures or the captions of a batch."""

    vectors: Tensor
    ids: Tensor
    """[len(vectors)], each below len(vectors)."""
    paired: Tensor
    """[t]: the row that belongs to each true pair."""


def infonce_loss(features: Features) -> Tensor:
    """CLIP's symmetric loss: each true pair against its picture's negatives, and against its caption's."""
    images, texts = _sides(features)
    positives = _positive_logits(images, texts)

    def one_way(queries: _Side, items: _Side) -> Tensor:
        negatives = _over_negatives(queries, items, lambda logits: logits.logsumexp(dim=1))
        return softplus(negatives[queries.paired] - positives).mean()

    return (one_way(images, texts) + one_way(texts, images)) / 2


def sigmoid_loss(features: Features) -> Tensor:
    """SigLIP's loss: each picture and caption is judged a pair or not, on its own."""
    images, texts = _sides(features)
    bias = features.logit_bias.mean()
    negatives = _over_negatives(texts, images, lambda logits: softplus(logits + bias).sum(dim=1))
    return (softplus(-_positive_logits(images, texts) - bias) + negatives).mean()


LOSSES: dict[str, Callable[[Features], Tensor]] = {"infonce": infonce_loss, "sigmoid": sigmoid_loss}


def _sides(features: Features) -> tuple[_Side, _Side]:
    """The scale is folded into the pictures' vectors, so that the product of the two sides is the logits."""
    owners = torch.repeat_interleave(features.caption_counts)
    image_ids, text_ids = (ids.unique(return_inverse=True)[1] for ids in (features.image_ids, features.text_ids))
    return (
        _Side(features.images * features.logit_scale.mean(), image_ids, owners),
        _Side(features.texts, text_ids, torch.arange(len(owners), device=owners.device)),
    )


def _positive_logits(images: _Side, texts: _Side) -> Tensor:
    return (images.vectors.index_select(0, images.paired) * texts.vectors).sum(dim=1)


def _over_negatives(queries: _Side, items: _Side, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Reduces each query's logits [items] to one number, leaving out the items that a true pair links it to."""
    query_links, item_links = queries.ids[queries.paired], items.ids[items.paired]

    def some_rows(vectors: Tensor, ids: Tensor) -> Tensor:
        logits = vectors @ items.vectors.T
        links = torch.zeros_like(logits).index_add_(1, item_links, (ids[:, None] == query_links).to(logits.dtype))
        return reduce(logits.masked_fill(links[:, items.ids] > 0, _IGNORED))

    step = max(1, SCORES_AT_ONCE * (1 if item_links.is_cpu else 64) // len(item_links))
    chunks = zip(queries.vectors.split(step), queries.ids.split(step), strict=True)
    return torch.cat([checkpoint(some_rows, *chunk, use_reentrant=False) for chunk in chunks])
