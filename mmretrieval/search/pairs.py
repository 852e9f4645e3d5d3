"""Each vector's nearest others, without comparing all with all."""

import math
from collections.abc import Iterator

import numpy as np

from mmretrieval.progress import progress

NEIGHBOURS = 10
_ALL_WITH_ALL = 20_000
_PROBES = 3
_ROWS_A_CELL_TO_TRAIN = 32
_ROUNDS = 6
_SCORES_AT_ONCE = 1 << 23


def near_pairs(vectors: np.ndarray, rows: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Pairs [n, 2] of places in `rows`, and their cosines [n]: each vector with its nearest that reach `least`.

    k-means sorts the vectors into 2 √rows cells, and each is compared with the members of its nearest few. That takes
    time in proportion to rows^1.5. The pairs come cell by cell, so that those of one vector are close together.
    """
    cells = _choose_cells(vectors, rows)
    cosines = np.full((len(rows), NEIGHBOURS), -np.inf, np.float32)
    others = np.zeros((len(rows), NEIGHBOURS), np.int64)
    count = cells.max(initial=0) + 1
    by_cell = zip(_by_cell(cells[:, :1], count), _by_cell(cells, count), strict=True)
    for members, visitors in progress("Comparing", by_cell, total=count, unit="cells"):
        for some, block in _blocks(vectors, rows, members, 256):
            for asking, queries in _blocks(vectors, rows, visitors, len(some)):
                scores = queries @ block.T
                scores[asking[:, None] == some] = -np.inf
                close = scores.max(axis=1) >= least
                asking, scores = asking[close], np.hstack([cosines[asking[close]], scores[close]])
                names = np.hstack([others[asking], np.broadcast_to(some, (len(asking), len(some)))])
                best = np.argpartition(scores, -NEIGHBOURS)[:, -NEIGHBOURS:]
                cosines[asking], others[asking] = (np.take_along_axis(a, best, 1) for a in (scores, names))
    order = np.argsort(cells[:, 0], kind="stable")
    own, slot = np.nonzero(cosines[order] >= least)
    own = order[own]
    pairs = np.sort(np.stack([own, others[own, slot]], axis=1))
    once = np.sort(np.unique(pairs[:, 0] * len(rows) + pairs[:, 1], return_index=True)[1])
    return pairs[once], cosines[own, slot][once]


def _choose_cells(vectors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[rows, probes]: each vector's own cell, and then the next nearest."""
    if len(rows) <= _ALL_WITH_ALL:
        return np.zeros((len(rows), 1), np.int64)
    count, random = 2 * math.isqrt(len(rows)), np.random.default_rng(0)
    sample = vectors[random.permutation(rows)[: count * _ROWS_A_CELL_TO_TRAIN]]
    centres = sample[:count].astype(np.float32)
    for _ in range(_ROUNDS):
        homes = _nearest_centres(sample, np.arange(len(sample)), centres, 1)
        for cell, members in enumerate(_by_cell(homes, count)):
            if length := np.linalg.norm(total := sample[members].sum(axis=0, dtype=np.float32)):
                centres[cell] = total / length
    return _nearest_centres(vectors, rows, centres, _PROBES)


def _nearest_centres(vectors: np.ndarray, rows: np.ndarray, centres: np.ndarray, count: int) -> np.ndarray:
    nearest = np.empty((len(rows), count), np.int64)
    for places, block in _blocks(vectors, rows, np.arange(len(rows)), len(centres)):
        scores = block @ centres.T
        for rank in range(count):
            nearest[places, rank] = best = scores.argmax(axis=1)
            scores[np.arange(len(best)), best] = -np.inf
    return nearest


def _by_cell(cells: np.ndarray, count: int) -> list[np.ndarray]:
    """For each cell, the rows of `cells` [n, probes] that name it."""
    ends = np.cumsum(np.bincount(cells.ravel(), minlength=count))
    return np.split(np.argsort(cells, axis=None, kind="stable") // cells.shape[1], ends[:-1])


def _blocks(
    vectors: np.ndarray, rows: np.ndarray, places: np.ndarray, against: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of the places with their float32 vectors, few enough to be scored against so many others at once."""
    step = max(1, _SCORES_AT_ONCE // max(against, vectors.shape[1]))
    for start in range(0, len(places), step):
        some = places[start : start + step]
        yield some, vectors[rows[some]].astype(np.float32)
