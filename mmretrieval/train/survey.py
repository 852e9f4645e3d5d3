"""What the training set's vectors say about its identities: how they vary, where they lie, and which are confused.

`ids` [n] number the identities from 0, and `vectors` [n, dimension] have unit length.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mmretrieval.train.comparisons import row_slices

_BETWEEN_SHARE = 0.025
"""Tuning stretches the few directions that tell its own identities apart, which would drown those of new ones."""


def fit_head(vectors: Tensor, ids: Tensor, width: int, shrinkage: float) -> Tensor:
    """[width, dimension + 1], with the bias last: linear discriminant analysis.

    It evens out the variation within identities, and then keeps the directions along which pictures vary most.
    `shrinkage`, in units of the mean variance, keeps it from magnifying directions that were quiet only by chance.
    """
    vectors, mean = vectors.double(), vectors.double().mean(dim=0)
    sizes = ids.bincount()
    own_centres = _sums(vectors, ids, len(sizes))[ids] / sizes[ids, None]
    within, between = vectors - own_centres, own_centres - mean
    variances, axes = torch.linalg.eigh(within.T @ within + _BETWEEN_SHARE * between.T @ between)
    evening = axes / (variances + shrinkage * variances.mean() + 1e-9).sqrt()
    evened = (vectors - mean) @ evening
    weight = (evening @ torch.linalg.eigh(evened.T @ evened).eigenvectors[:, -width:]).T
    weight /= weight.norm(dim=1).mean()
    return torch.column_stack([weight, -weight @ mean]).float()


def centres(vectors: Tensor, ids: Tensor, count: int) -> Tensor:
    """Unit vectors [count, dimension], and zeros for an identity with no picture."""
    return normalize(_sums(vectors, ids, count), dim=1)


def nearest_others(points: Tensor, count: int) -> Tensor:
    """int64 [len(points), at most count]: an exact search, a few rows at a time."""
    nearest = []
    for rows in row_slices(len(points), len(points), points.device):
        cosines = points[rows] @ points.T
        cosines.diagonal(rows.start).fill_(-torch.inf)
        nearest.append(cosines.topk(min(count, len(points) - 1)).indices)
    return torch.cat(nearest)


def _sums(vectors: Tensor, ids: Tensor, count: int) -> Tensor:
    return vectors.new_zeros(count, vectors.shape[1]).index_add_(0, ids, vectors)
