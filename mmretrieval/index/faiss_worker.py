"""The program that a `FaissProcess` runs. It alone imports FAISS.

The structure is an inverted file of 4-bit product-quantised residuals, which FAISS scans in SIMD registers. A vector's
id in it is its row. It only proposes candidates: their scores come from the stored vectors.
"""

import os
import pickle
import signal
import sys
from functools import lru_cache

import faiss
import numpy as np
from faiss.contrib.inspect_tools import get_invlist_sizes

from mmretrieval.index.exact import as_float32


class Worker:
    """Vectors come as float16 [n, dimension], and queries as float32."""

    def train(self, kind: str, sample: np.ndarray) -> None:
        self._index = faiss.index_factory(sample.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
        self._index.train(as_float32(sample))

    def load(self, file: str) -> None:
        self._index = _read(file, 0)

    def add(self, vectors: np.ndarray) -> None:
        self._index.add(as_float32(vectors))

    def save(self, file: str) -> None:
        with open(file, "xb") as stream:  # noqa: PTH123 - FAISS's own writer loses the cause of a failure
            failures = []

            def write(data: bytes) -> int:
                try:
                    return stream.write(data)
                except OSError as error:
                    failures.append(error)
                    return 0

            try:
                faiss.write_index(self._index, faiss.PyCallbackIOWriter(write))
            except RuntimeError as error:
                raise (failures[0] if failures else error) from None
            stream.flush()
            os.fsync(stream.fileno())
        del self._index

    def nearest(self, queries: np.ndarray, vectors: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Exact scores and positions [queries, k]."""
        return faiss.knn(queries, as_float32(vectors), min(k, len(vectors)), faiss.METRIC_INNER_PRODUCT)

    def list_ranks(self, file: str, queries: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
        """[queries, k]: how many lists each query probes before it reaches each of its neighbours [queries, k, d]."""
        index = _mapped(file)
        order = index.quantizer.search(queries, index.nlist)[1]
        lists = index.quantizer.assign(as_float32(neighbours.reshape(-1, index.d)), 1).reshape(len(queries), -1)
        return np.take_along_axis(order.argsort(axis=1), lists, axis=1)

    def search(self, file: str, queries: np.ndarray, k: int, probes: int, bitmap: bytes | None = None) -> np.ndarray:
        """Rows [queries, k], likeliest first, and -1 where there are too few. A bitmap of rows takes one query."""
        index, options = _mapped(file), {}
        if bitmap is not None:
            probes = _probes_within(file, queries, probes, bitmap)
            options["sel"] = faiss.IDSelectorBitmap(np.frombuffer(bitmap, np.uint8))
        return index.search(queries, k, params=faiss.SearchParametersIVF(nprobe=probes, **options))[1]


def _probes_within(file: str, query: np.ndarray, probes: int, bitmap: bytes) -> int:
    """Enough lists to meet as many allowed rows as a search without a filter meets rows, wherever those lie."""
    index = _mapped(file)
    order = index.quantizer.search(query, index.nlist)[1][0]
    wanted = _list_sizes(file)[order[:probes]].sum()
    return min(index.nlist, 1 + int(np.searchsorted(_allowed_sizes(file, bitmap)[order].cumsum(), wanted)))


@lru_cache(2)
def _list_sizes(file: str) -> np.ndarray:
    return get_invlist_sizes(_mapped(file).invlists)


@lru_cache(16)
def _allowed_sizes(file: str, bitmap: bytes) -> np.ndarray:
    lists, allowed = _mapped(file).invlists, np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little")
    return np.array(
        [
            np.count_nonzero(allowed[faiss.rev_swig_ptr(lists.get_ids(number), size)]) if size else 0
            for number, size in enumerate(_list_sizes(file).tolist())
        ]
    )


@lru_cache(2)
def _mapped(file: str) -> faiss.Index:
    return _read(file, faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)


def _read(file: str, flags: int) -> faiss.Index:
    folder, name = os.path.split(file)
    os.chdir(folder)  # FAISS cannot spell every path, but the file's own name is plain.
    try:
        return faiss.read_index(name, flags)
    finally:
        os.chdir(os.sep)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker, requests, answers = Worker(), sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What FAISS prints must not get among the answers.
    while requests.peek(1):  # type: ignore[union-attr]
        method, arguments = pickle.load(requests)
        try:
            result = getattr(worker, method)(*arguments)
        except Exception as error:
            result = error
        pickle.dump(result, answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()


if __name__ == "__main__":
    main()
