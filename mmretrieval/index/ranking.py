"""The rows nearest to a query: exactly where that is quick, and otherwise FAISS's candidates, scored exactly."""

import logging
from functools import cached_property

import numpy as np

from mmretrieval.index import exact
from mmretrieval.index import structure as limits
from mmretrieval.index.faiss_process import FaissError, FaissProcess
from mmretrieval.index.store import Store
from mmretrieval.index.structure import RECALL_TARGET, TOP, Structure

log = logging.getLogger(__name__)

_CANDIDATE_COST = 8
"""Finding and scoring a candidate costs about as much as comparing with so many vectors in a row."""


class Selection:
    """Some of the rows, given as bool [rows]."""

    def __init__(self, mask: np.ndarray) -> None:
        self.mask = mask
        self.count = np.count_nonzero(mask)

    @cached_property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.mask)

    @cached_property
    def bitmap(self) -> bytes:
        return np.packbits(self.mask, bitorder="little").tobytes()


class Ranker:
    def __init__(self, store: Store, faiss: FaissProcess) -> None:
        found = Structure.of(store)  # Before the vectors, so that it cannot be ahead of them.
        self.structure = found if found and found.recall >= RECALL_TARGET else None
        self.vectors = store.vectors()
        self._home, self._faiss = store.home, faiss
        if self.structure:
            faiss.start()

    def nearest(self, query: np.ndarray, k: int, among: Selection | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The cosines and rows of the `k` vectors nearest to a float32 unit vector [dimension], best first."""
        rows = self._candidates(query, k, among)
        if rows is None and among:
            rows = among.rows
        scores = exact.cosines(self.vectors, query, rows)
        return exact.best(scores, np.arange(len(scores)) if rows is None else rows, k)

    def _candidates(self, query: np.ndarray, k: int, among: Selection | None) -> np.ndarray | None:
        """None if all rows should be compared."""
        structure, count = self.structure, among.count if among else len(self.vectors)
        if not structure or count <= limits.EXACT_ROWS:
            return None
        more = max(1, k / TOP)
        depth, probes = round(structure.depth * more), round(structure.probes * more**0.25)
        if depth * _CANDIDATE_COST > count:
            return None
        file = self._home / structure.file
        try:
            [rows] = self._faiss.call("search", str(file), query[None], depth, probes, among and among.bitmap)
        except (FaissError, OSError) as error:
            self.structure = None
            if file.exists():  # Or else a writer has just replaced it.
                log.warning("Searching the slow way, without %s; delete it and run index again. %s", file, error)
            return None
        tail = np.arange(structure.rows, len(self.vectors))
        rows = np.concatenate(
            [rows[(rows >= 0) & (rows < structure.rows)], tail[among.mask[structure.rows :]] if among else tail]
        )
        return rows if len(rows) >= k else None
