"""Exact search: the cosine with every vector, straight from float16."""

from collections.abc import Iterator

import numpy as np

_CACHED_NUMBERS = 1 << 16
"""A block of this many float32 stays in a core's cache between the passes over it."""
_WIDENED_SCALE = np.float32(2.0**112)
_NO_EXTRA_SIGN_BITS = np.int32(-0x70000001)


def cosines(vectors: np.ndarray, query: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """float32 [n]: a unit query [dimension] against all float16 vectors, or against those in `rows`."""
    query = np.asarray(query, np.float32) * _WIDENED_SCALE
    scores = [block @ query for block in _widened(vectors, rows, max(1, _CACHED_NUMBERS // len(query)))]
    return np.concatenate(scores) if scores else np.empty(0, np.float32)


def as_float32(vectors: np.ndarray) -> np.ndarray:
    """The same as `astype` for finite float16 [n, dimension], and quicker."""
    result, at_once = np.empty(vectors.shape, np.float32), max(1, _CACHED_NUMBERS // vectors.shape[1])
    for number, block in enumerate(_widened(vectors, None, at_once)):
        np.multiply(block, _WIDENED_SCALE, out=result[number * at_once : (number + 1) * at_once])
    return result


def best(scores: np.ndarray, rows: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """The `k` highest scores and their rows, best first. Of equals, the earlier row comes first."""
    if len(scores) > k:
        kept = scores >= np.partition(scores, -k)[-k]
        scores, rows = scores[kept], rows[kept]
    order = np.lexsort((rows, -scores))[:k]
    return scores[order], rows[order]


def _widened(vectors: np.ndarray, rows: np.ndarray | None, at_once: int) -> Iterator[np.ndarray]:
    """Blocks of the vectors as float32, 2**112 times too small. Each overwrites the one before.

    NumPy converts float16 one number at a time. Shifting the bits into place is exact too, and several times as quick.
    """
    bits, count = np.asarray(vectors).view(np.int16), len(vectors if rows is None else rows)
    buffer = np.empty((min(at_once, count), bits.shape[1]), np.int32)
    for start in range(0, count, at_once):
        block = bits[start : start + at_once] if rows is None else bits[rows[start : start + at_once]]
        wide = buffer[: len(block)]
        wide[:] = block
        wide <<= 13
        wide &= _NO_EXTRA_SIGN_BITS
        yield wide.view(np.float32)
