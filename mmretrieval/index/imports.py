"""Adding ready-made vectors, in blocks, so that memory does not grow with their number."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from mmretrieval.data import embeddings
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.storage import digest_of
from mmretrieval.index import exact
from mmretrieval.index.catalogue import READY_MADE, Addition, details
from mmretrieval.index.dates import stated_date
from mmretrieval.index.filters import Condition
from mmretrieval.index.writer import Writer
from mmretrieval.progress import progress

_BLOCK = 25_000
_BLOCK_SHARE = 32
"""A commit rewrites much of the catalogue's tree of digests, so blocks grow to this share of a large index."""
_ROUNDING = 1e-3
_STATE = "SELECT path, id, source, digest, details FROM pictures JOIN vectors USING (row) WHERE path IN ({})"


class Importer:
    def __init__(self, writer: Writer, skips: Skips) -> None:
        self.count = 0
        self._writer, self._catalogue, self._skips = writer, writer.store.catalogue, skips
        self._met = np.zeros(self._catalogue.last_id() + 1, bool)
        """By id, whether this run has met each older picture. Higher ids are its own."""

    def add(self, folder: Path) -> None:
        rows = _unit_vectors(folder)
        with progress("Importing", total=embeddings.count(folder), unit="vectors") as bar:
            while block := list(islice(rows, max(_BLOCK, self._catalogue.vector_count() // _BLOCK_SHARE))):
                self._add_block(block, str(folder))
                bar.update(len(block))

    def missing(self, source: str) -> list[str]:
        """The paths that came from this source once, and that this run has not met."""
        ids = self._catalogue.numbers("id", Condition("source = ? AND id < ?", (os.fsencode(source), len(self._met))))
        paths = self._catalogue.query_each("SELECT path FROM pictures WHERE id IN ({})", ids[~self._met[ids]].tolist())
        return [os.fsdecode(path) for (path,) in paths]

    def _add_block(self, block: list[tuple[Sample, np.ndarray | None]], source: str) -> None:
        found = self._catalogue.query_each(_STATE, (os.fsencode(sample.path) for sample, _ in block))
        older = {os.fsdecode(path): state for path, *state in found}
        met = {path for path, (number, *_) in older.items() if number >= len(self._met) or self._met[number]}
        additions, vectors = [], {}
        for sample, vector in block:
            if sample.path in met:
                self._skips.add(f"{source}/{sample.path}", "an earlier vector has the same image_path")
            elif vector is None:
                self._skips.add(f"{source}/{sample.path}", "its vector is zero or not a number")
            else:
                digest, state = digest_of(vector.tobytes()), older.get(sample.path)
                if state and state[1] != os.fsencode(source) and state[2] != digest and _is_bare(sample.path):
                    why = f"another vector, from {os.fsdecode(state[1])}, has the same image_path"
                    self._skips.add(f"{source}/{sample.path}", why)
                    continue
                met.add(sample.path)
                self.count += 1
                if state and state[1:] == [os.fsencode(source), digest, details(sample)]:
                    self._met[state[0]] = True
                else:
                    additions.append(Addition(sample, source, READY_MADE, digest, stated_date(sample)))
                    vectors[digest] = vector
        for digest in self._catalogue.rows_of(sorted(vectors)):
            del vectors[digest]
        self._writer.add(additions, vectors)
        self._writer.commit()


def _is_bare(path: str) -> bool:
    """Whether two folders of vectors may mean different pictures by it, as with the keys of img2dataset's samples."""
    return not (Path(path).is_absolute() or "://" in path)


def _unit_vectors(folder: Path) -> Iterator[tuple[Sample, np.ndarray | None]]:
    """Each sample with its float16 vector, or with None if that cannot be scaled to length one."""
    for samples, vectors in embeddings.read_blocks(folder):
        with np.errstate(all="ignore"):
            halves = np.array(vectors, np.float16, order="C")
            # Those that are right as far as float16 goes keep their bits, which is also much quicker.
            wide = exact.as_float32(halves)
            odd = ~(np.abs(np.vecdot(wide, wide) - 1) < _ROUNDING)
            unscaled = vectors[odd].astype(np.float64)
            scaled = unscaled / np.linalg.norm(unscaled, axis=1, keepdims=True)
        halves[odd], usable = scaled, ~odd
        usable[odd] = np.isfinite(scaled).all(axis=1)
        for sample, vector, fine in zip(samples, halves, usable.tolist(), strict=True):
            yield sample, vector if fine else None
