"""Running built towers with ONNX Runtime. Nothing here imports torch."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
import onnxruntime

from mmretrieval.data.parallel import core_count
from mmretrieval.encode.cpu.tokenizer import Tokenizer
from mmretrieval.models.spec import Preprocess

GRAPH_FILE = "graph.onnx"
EMBEDDINGS_FILE = "embeddings.npy"

_TOKENS_AT_ONCE = 400
"""Enough to use each weight many times, and few enough for a layer's values to stay in the processor's cache."""
_RUNS_TO_SETTLE = 8
"""A process that runs so many texts is here for more than one search, and gains by a slower start."""


def open_session(graph: Path, threads: int, *, packed: bool = True) -> onnxruntime.InferenceSession:
    """Packing the weights up front makes every run a little quicker, but takes longer than one query does."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # The graph is written as it should run, so optimising it would only slow the start.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.disable_prepacking", "0" if packed else "1")
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


class CpuImageTower:
    """A call uses one core. Each core runs a batch of its own, which needs no synchronising between layers."""

    def __init__(self, folder: Path, preprocess: Preprocess) -> None:
        self._session = open_session(folder / GRAPH_FILE, threads=1)
        self.batch_size = max(1, _TOKENS_AT_ONCE // int(self._session.get_modelmeta().custom_metadata_map["tokens"]))
        self.workers = core_count()
        self.decode_at_least: int | None = preprocess.decode_at_least

    def __call__(self, pixels: Sequence[np.ndarray]) -> np.ndarray:
        return self._session.run(None, {"input": np.stack(pixels)})[0]


class CpuTextTower:
    """A call uses all cores, since a person is usually waiting for one query."""

    batch_size = 256

    def __init__(self, folder: Path) -> None:
        self._graph = folder / GRAPH_FILE
        self._session = open_session(self._graph, core_count(), packed=False)
        self._runs = count(1)
        self._causal = self._session.get_modelmeta().custom_metadata_map["causal"] == "True"
        self._embeddings = np.load(folder / EMBEDDINGS_FILE, mmap_mode="r")
        self._tokenizer = Tokenizer(folder)

    def tokenize(self, texts: Sequence[str]) -> np.ndarray:
        return self._tokenizer(texts)

    def __call__(self, tokens: np.ndarray) -> np.ndarray:
        # Texts of equal length run together, so that a causal tower computes no padding at all.
        lengths = self._tokenizer.lengths(tokens) if self._causal else np.full(len(tokens), tokens.shape[1])
        vectors = []
        for length in sorted(set(lengths.tolist())):
            alike, step = tokens[lengths == length, :length], max(1, core_count() * _TOKENS_AT_ONCE // length)
            vectors += [self._run(alike[start : start + step]) for start in range(0, len(alike), step)]
        return np.concatenate(vectors)[np.argsort(np.argsort(lengths, kind="stable"))]

    def _run(self, tokens: np.ndarray) -> np.ndarray:
        if next(self._runs) == _RUNS_TO_SETTLE and self._graph.exists():
            self._session = open_session(self._graph, core_count())
            self._tokenizer.settle()
        return self._session.run(None, {"input": self._embeddings[tokens].astype(np.float32)})[0]
