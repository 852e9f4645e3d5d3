"""Finding how far a search must look to reach the recall target, and measuring what it then reaches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mmretrieval.index import exact
from mmretrieval.index.faiss_process import FaissProcess
from mmretrieval.index.store import Store
from mmretrieval.index.structure import RECALL_TARGET, TOP, Structure
from mmretrieval.progress import progress

_PICTURE_QUERIES = 256
_ROWS_AT_ONCE = 32_768
_MAX_DEPTH = 4_096
_PROBED, _KEPT = 0.994, 0.997
"""The shares of true neighbours that the lists must hold and the candidates keep, with a margin over the target."""
_WIDENINGS = (1, 1.5, 3, 8)


def tune(faiss: FaissProcess, store: Store, structure: Structure, texts: np.ndarray) -> Structure:
    """Sets `probes` and `depth` on every other query, and measures recall on the rest.

    Texts [n, dimension] lie far from all pictures and need a wider search than pictures do. The harder kind decides.
    """
    vectors, file = store.vectors()[: structure.rows], str(store.home / structure.file)
    own = np.random.default_rng(1).choice(len(vectors), min(_PICTURE_QUERIES, len(vectors)), replace=False)
    queries = np.concatenate([texts, exact.as_float32(vectors[own])], dtype=np.float32)
    truth = _true_neighbours(faiss, vectors, queries, np.concatenate([np.full(len(texts), -1), own]))
    is_text, held_out = np.arange(len(queries)) < len(texts), np.arange(len(queries)) % 2 == 1

    def enough(ranks: np.ndarray, share: float) -> int:
        kinds = (ranks[kind & ~held_out] for kind in (is_text, ~is_text) if kind.any())
        return 1 + max(int(np.quantile(kind, share, method="higher")) for kind in kinds)

    def measured(probes: int, depth: int) -> Structure:
        # Exact scoring puts a true neighbour among the results if it is among the candidates.
        found = _ranks(truth[held_out], faiss.call("search", file, queries[held_out], depth, probes)) < depth
        text = float(found[is_text[held_out]].mean()) if len(texts) else None
        picture = float(found[~is_text[held_out]].mean())
        return replace(
            structure, tuned_rows=len(vectors), probes=probes, depth=depth, text_recall=text, picture_recall=picture
        )

    list_ranks = faiss.call("list_ranks", file, queries, vectors[truth])
    probes = enough(list_ranks, _PROBED)
    ranks = _ranks(truth, faiss.call("search", file, queries, _MAX_DEPTH, probes))
    depth = max(4 * TOP, enough(np.where(list_ranks < probes, ranks, 0), _KEPT))
    for widening in _WIDENINGS:
        if (tuned := measured(round(widening * probes), round(widening * depth))).recall >= RECALL_TARGET:
            break
    return tuned


def blocks(title: str, vectors: np.ndarray, first: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    """The vectors from `first` on, a block at a time with its first row, under a progress bar."""
    with progress(title, total=len(vectors) - first, unit="vectors") as bar:
        for start in range(first, len(vectors), _ROWS_AT_ONCE):
            yield start, (block := vectors[start : start + _ROWS_AT_ONCE])
            bar.update(len(block))


def _true_neighbours(faiss: FaissProcess, vectors: np.ndarray, queries: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Rows [queries, TOP] by exact search. A stored picture does not count as its `own` neighbour."""
    scores, rows = np.empty((len(queries), 0), np.float32), np.empty((len(queries), 0), np.int64)
    for start, block in blocks("Measuring recall", vectors):
        new_scores, positions = faiss.call("nearest", queries, block, TOP + 1)
        new_scores[positions + start == own[:, None]] = -np.inf
        scores, rows = np.hstack([scores, new_scores]), np.hstack([rows, positions + start])
        best = np.argsort(-scores, axis=1, kind="stable")[:, :TOP]
        scores, rows = np.take_along_axis(scores, best, 1), np.take_along_axis(rows, best, 1)
    return rows


def _ranks(truth: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """[queries, TOP]: each true neighbour's place among its query's candidates, or their number if it is missing."""
    same = truth[:, :, None] == candidates[:, None, :]
    return np.where(same.any(axis=2), same.argmax(axis=2), candidates.shape[1])
