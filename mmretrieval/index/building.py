"""Keeping the FAISS file in step with the vectors."""

import logging
import math
import os
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from mmretrieval.data.parallel import core_count
from mmretrieval.index import structure as limits
from mmretrieval.index.faiss_process import FaissError, FaissProcess
from mmretrieval.index.store import Store
from mmretrieval.index.structure import Structure
from mmretrieval.index.tuning import blocks, tune

log = logging.getLogger(__name__)

MAX_TAIL = 2_000
"""So many new vectors are searched exactly, beside the file. More are added to it."""
_RETUNE_GROWTH = 1.05
_RETRAIN_GROWTH = 2
_MANY_LISTS = 4_096
_SAMPLE_PER_LIST = 32
_MAX_CODES = 512


def refresh(store: Store, text_queries: Callable[[], np.ndarray]) -> None:
    """Does as little as keeps searches quick and their recall known. Needs the writer's lock."""
    count, old = store.catalogue.vector_count(), Structure.of(store)
    try:
        if count > limits.EXACT_ROWS and (not old or count - old.rows > MAX_TAIL):
            with closing(FaissProcess(core_count())) as faiss:
                faiss.start()
                _build(faiss, store, old, text_queries).save(store)
    finally:
        kept = Structure.of(store)
        for file in store.home.glob("*.faiss"):
            if not kept or file.name != kept.file:
                with suppress(PermissionError):  # Windows keeps a file that a reader has mapped, until the next run.
                    file.unlink()


def choose_kind(count: int, dimension: int) -> str:
    """Each code is 4 bits, mostly for two dimensions."""
    most = min(_MAX_CODES, max(1, dimension // 2))
    codes = max(codes for codes in range(1, most + 1) if dimension % codes == 0)
    return f"IVF{_list_count(count)},PQ{codes}x4fsr"


def _list_count(count: int) -> int:
    """More lists spare a text query much of its scanning, but every vector must be compared with each."""
    root = math.isqrt(count)
    return max(root, min(2 * root, _MANY_LISTS))


def _build(
    faiss: FaissProcess, store: Store, old: Structure | None, text_queries: Callable[[], np.ndarray]
) -> Structure:
    vectors = store.vectors()
    base = _reopen(faiss, store, old) or _train(faiss, vectors)
    for _, block in blocks("Building", vectors, base.rows):
        faiss.call("add", block)
    file = store.home / f"search-{os.urandom(4).hex()}.faiss"
    faiss.call("save", str(file))
    new = replace(base, file=file.name, size=file.stat().st_size, rows=len(vectors))
    if new.rows > _RETUNE_GROWTH * new.tuned_rows:
        new = tune(faiss, store, new, text_queries())
    return new


def _reopen(faiss: FaissProcess, store: Store, old: Structure | None) -> Structure | None:
    if old and store.catalogue.vector_count() <= _RETRAIN_GROWTH * old.trained_rows:
        with suppress(FaissError):  # A damaged file is built anew.
            faiss.call("load", str(store.home / old.file))
            return old
    return None


def _train(faiss: FaissProcess, vectors: np.ndarray) -> Structure:
    count, kind = len(vectors), choose_kind(*vectors.shape)
    log.info("Building the search structure for %s vectors.", f"{count:,}")
    sample = np.random.default_rng(0).choice(count, min(count, _SAMPLE_PER_LIST * _list_count(count)), replace=False)
    faiss.call("train", kind, vectors[np.sort(sample)])
    return Structure(file="", size=0, kind=kind, rows=0, trained_rows=count)
