"""Scores from vectors. Each is a fraction from 0 to 1."""

import numpy as np

_SCORES_AT_ONCE = 1 << 24


def first_match_ranks(
    queries: np.ndarray, query_ids: np.ndarray, items: np.ndarray, item_ids: np.ndarray
) -> np.ndarray:
    """For each query, how many items rank above the best one that shares its id.

    Queries are [n, dimension], items [m, dimension]. Ties go to the earlier item, as in a stable sort, so that a
    model whose vectors have collapsed scores as chance would.
    """
    ranks = np.empty(len(queries), dtype=np.int64)
    step = max(1, _SCORES_AT_ONCE // len(items))
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        scores = np.nan_to_num(queries[rows] @ items.T, copy=False)
        match = np.where(query_ids[rows, None] == item_ids, scores, -np.inf).argmax(axis=1, keepdims=True)
        best = np.take_along_axis(scores, match, axis=1)
        ranks[rows] = np.where(np.arange(len(items)) < match, scores >= best, scores > best).sum(axis=1)
    return ranks


def retrieval_recalls(
    images: np.ndarray, texts: np.ndarray, owners: np.ndarray, ks: tuple[int, ...] = (1, 5, 10)
) -> dict[str, float]:
    """CLIP_benchmark's recalls, where text `i` describes picture `owners[i]`. Any of a picture's texts is a hit."""
    pictures = np.arange(len(images))
    ranks = {
        "image_retrieval": first_match_ranks(texts, owners, images, pictures),
        "text_retrieval": first_match_ranks(images, pictures, texts, owners),
    }
    return {f"{task}_recall@{k}": float((rank < k).mean()) for task, rank in ranks.items() for k in ks}


def classification_scores(images: np.ndarray, classes: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Accuracy of giving each picture its nearest class vector, where picture `i` belongs to class `targets[i]`."""
    ranks = first_match_ranks(images, targets, classes, np.arange(len(classes)))
    sizes = np.bincount(targets)
    recalls = np.bincount(targets, weights=ranks == 0)[sizes > 0] / sizes[sizes > 0]
    return {
        "acc1": float((ranks < 1).mean()),
        "acc5": float((ranks < 5).mean()),
        "mean_per_class_recall": float(recalls.mean()),
    }
