"""Nearest vectors, with FAISS. The FAISS file is derived from the stored vectors and can always be rebuilt."""

from contextlib import suppress

import faiss
import numpy as np

from mmretrieval.files import staged
from mmretrieval.index.store import Store

KIND = "exact"
_FILE = "search.faiss"
_ROWS_AT_ONCE = 16_384
_MAX_TAIL = 2_000


class Neighbours:
    """Searches the rows in the FAISS file, and the tail of rows that were stored after it was written."""

    def __init__(self, store: Store) -> None:
        self._saved = _read(store)  # Before the vectors, so that it cannot be ahead of them.
        vectors = store.vectors()
        self.count = len(vectors)
        self._tail = _build(vectors[self._saved.ntotal :])

    def search(self, query: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The cosines and rows of the `k` vectors nearest to a unit vector [dimension], best first."""
        scores, rows = [np.empty(0, np.float32)], [np.empty(0, np.int64)]
        for part, first_row in ((self._saved, 0), (self._tail, self._saved.ntotal)):
            if part.ntotal:  # Asked for more than it has, FAISS fills up with -1.
                found_scores, found_rows = part.search(query[None], min(k, part.ntotal))
                scores.append(found_scores[0])
                rows.append(found_rows[0] + first_row)
        all_scores, all_rows = np.concatenate(scores), np.concatenate(rows)
        best = np.lexsort((all_rows, -all_scores))[:k]
        return all_scores[best], all_rows[best]


def refresh(store: Store) -> None:
    """Writes the FAISS file anew if there is none, or if its tail has grown long. Needs the writer's lock."""
    vectors, saved = store.vectors(), _read(store).ntotal
    if not saved or len(vectors) - saved > _MAX_TAIL:
        # Never in place: overwriting a file that a reader has mapped kills that reader.
        with staged(store.folder / _FILE) as draft, draft.open("wb") as file:
            faiss.write_index(_build(vectors), faiss.PyCallbackIOWriter(file.write))


def _build(vectors: np.ndarray) -> faiss.Index:
    index = faiss.IndexScalarQuantizer(vectors.shape[1], faiss.ScalarQuantizer.QT_fp16, faiss.METRIC_INNER_PRODUCT)
    for start in range(0, len(vectors), _ROWS_AT_ONCE):
        index.add_sa_codes(np.ascontiguousarray(vectors[start : start + _ROWS_AT_ONCE]).view(np.uint8))
    return index


def _read(store: Store) -> faiss.Index:
    """The saved index, or an empty one if the file is missing, damaged, or from other vectors."""
    with suppress(RuntimeError, TypeError):  # TypeError: FAISS cannot spell this path.
        index = faiss.read_index(str(store.folder / _FILE), faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
        vectors, last = store.vectors(), index.ntotal - 1
        if 0 <= last < len(vectors) and np.array_equal(index.reconstruct(last), vectors[last]):
            return index
    return _build(np.empty((0, store.dimension), np.float16))
