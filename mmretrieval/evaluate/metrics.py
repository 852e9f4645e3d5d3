"""Scores from vectors. Each is a fraction from 0 to 1."""

from collections.abc import Iterator

import numpy as np

FOLDS = 10
_FALSE_ACCEPT_RATES = (0.1, 0.01, 0.001)
_BINS = 20_000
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


def identity_scores(vectors: np.ndarray, ids: np.ndarray, ks: tuple[int, ...] = (1, 5, 10)) -> dict[str, float]:
    """Each vector [n, dimension] queries all the others. One that shares its id with no other is only a distractor.

    `map@r` is the mean average precision over the first R results, for a query that has R right ones (Musgrave et
    al., 2020). `recall@K` counts a query that has any right result in its first K.
    """
    _, ids, sizes = np.unique(ids, return_inverse=True, return_counts=True)
    queries, terms = np.flatnonzero(sizes[ids] > 1), []
    depth = min(len(ids) - 1, max(sizes.max() - 1, *ks))
    places = np.arange(1, depth + 1)
    for rows, scores in _score_rows(vectors, queries):
        right, wanted = ids[_best_first(scores, depth)] == ids[rows, None], sizes[ids[rows]] - 1
        precisions = right.cumsum(axis=1) / places * (right & (places <= wanted[:, None]))
        terms.append([right[:, 0], precisions.sum(axis=1) / wanted, *(right[:, :k].any(axis=1) for k in ks)])
    names = ("precision@1", "map@r", *(f"recall@{k}" for k in ks))
    return dict(zip(names, np.hstack(terms).mean(axis=1).tolist(), strict=True))


def identity_threshold(vectors: np.ndarray, ids: np.ndarray) -> float:
    """The cosine that best tells all pairs of the vectors apart, with same and different pairs weighing equally."""
    edges = np.linspace(-1, 1, _BINS + 1)
    same, different = np.zeros((2, _BINS))
    for rows, scores in _score_rows(vectors, np.arange(len(ids))):
        alike = ids[rows, None] == ids
        same += np.histogram(np.minimum(scores[alike], 1), _BINS, (-1, 1))[0]
        different += np.histogram(np.minimum(scores[~alike], 1), _BINS, (-1, 1))[0]
    gains = different.cumsum() / max(different.sum(), 1) - same.cumsum() / max(same.sum(), 1)
    return float(np.median(edges[1:][gains == gains.max()]))


def verification_scores(cosines: np.ndarray, same: np.ndarray) -> dict[str, float]:
    """LFW's measures of pairs. Pair i is in fold i mod 10, so that a table sorted by its answers gives fair folds.

    `accuracy` judges each fold by the threshold that is best on the others. `tar@far=F` is the share of same pairs
    that are accepted while at most F of the different ones are.
    """
    folds = np.arange(len(same)) % FOLDS
    accuracies = []
    for fold in range(FOLDS):
        thresholds, right, wrong = _accepted(cosines[folds != fold], same[folds != fold])
        accuracies.append(((cosines > thresholds[(right - wrong).argmax()]) == same)[folds == fold].mean())
    _, right, wrong = _accepted(cosines, same)
    true_rate, false_rate = right / right[-1], wrong / wrong[-1]
    return {
        "accuracy": float(np.mean(accuracies)),
        "auc": float(np.trapezoid(true_rate, false_rate)),
        **{f"tar@far={rate}": float(true_rate[false_rate <= rate].max()) for rate in _FALSE_ACCEPT_RATES},
    }


def _accepted(cosines: np.ndarray, same: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Falling thresholds that lie midway between the cosines, and how many same and different pairs exceed each."""
    values, places = np.unique(-np.nan_to_num(cosines).astype(np.float64), return_inverse=True)
    thresholds = np.r_[np.inf, -(values[1:] + values[:-1]) / 2, -np.inf]
    return thresholds, np.r_[0, np.bincount(places, same).cumsum()], np.r_[0, np.bincount(places, ~same).cumsum()]


def _score_rows(vectors: np.ndarray, queries: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of the queries at a time, with their cosines [rows, n] to all vectors. A query's own is -inf."""
    step = max(1, _SCORES_AT_ONCE // len(vectors))
    for start in range(0, len(queries), step):
        rows = queries[start : start + step]
        scores = np.nan_to_num(vectors[rows] @ vectors.T, copy=False)
        scores[np.arange(len(rows)), rows] = -np.inf
        yield rows, scores


def _best_first(scores: np.ndarray, depth: int) -> np.ndarray:
    """[rows, depth]: the columns of each row's highest scores."""
    best = np.argpartition(-scores, depth - 1, axis=1)[:, :depth]
    return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, axis=1), axis=1), axis=1)
