"""Getting a vector for each new picture: from the model, from a copy, or ready-made."""

from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from mmretrieval.data import embeddings
from mmretrieval.data.parallel import map_readable
from mmretrieval.data.sample import Sample, Skips, pool
from mmretrieval.data.storage import digest_of, read_bytes
from mmretrieval.encode.model import Model
from mmretrieval.files import stamp
from mmretrieval.index.catalogue import READY_MADE, Addition, details
from mmretrieval.index.dates import date_taken
from mmretrieval.index.writer import Writer
from mmretrieval.progress import progress

States = dict[str, tuple[str, str]]

_ROWS_AT_ONCE = 8192


def add_pictures(
    writer: Writer,
    sources: dict[str, list[Sample]],
    known: States,
    model: Model,
    skips: Skips,
    on_progress: Callable[[int, int], None],
) -> None:
    """Adds the samples that are new or changed. Content that the index has seen before is not embedded again."""
    changed = _changed(sources, known)
    bar = progress("Indexing", total=len(changed), unit="pictures")
    digests: dict[str, bytes] = {}
    waiting: dict[bytes, list[Addition]] = {}

    def add(addition: Addition) -> None:
        writer.add_picture(addition)
        bar.update()
        on_progress(int(bar.n), len(changed))

    def unseen() -> Iterator[Sample]:
        for sample, (digest, taken) in map_readable(_identify, (sample for sample, _, _ in changed.values()), skips):
            addition = Addition(*changed[sample.path], digest, taken)
            if digest in waiting:
                waiting[digest].append(addition)
            elif writer.knows(digest):
                add(addition)
            else:
                digests[sample.path], waiting[digest] = digest, [addition]
                yield sample

    with bar:
        on_progress(0, len(changed))
        pending = unseen()
        if (first := next(pending, None)) is None:
            return
        model.warm_up()
        bar.unpause()  # Loading is no part of the rate.
        for sample, vector in model.stream_samples(chain([first], pending), skips):
            digest = digests.pop(sample.path)
            if _stamp(sample) == waiting[digest][0].stamp:
                writer.add_vector(digest, vector)
                for addition in waiting.pop(digest):
                    add(addition)
            else:
                skips.add(sample.path, "it changed while it was being read")
    for original, *copies in waiting.values():
        for copy in copies:
            skips.add(copy.sample.path, skips.reasons[original.sample.path])


def _identify(sample: Sample) -> tuple[bytes, str | None]:
    data = read_bytes(sample)
    return digest_of(data), date_taken(data)


def _changed(sources: dict[str, list[Sample]], known: States) -> dict[str, tuple[Sample, str, str]]:
    """By path, each sample that the index does not have as it is now, with its source and its stamp."""
    pooled: dict[str, Sample] = {}
    for sample in chain.from_iterable(sources.values()):
        pool(pooled, sample)
    origins = {sample.path: source for source, samples in sources.items() for sample in samples}
    stamped = ((sample, origins[path], _stamp(sample)) for path, sample in pooled.items())
    return {
        sample.path: (sample, source, now)
        for sample, source, now in stamped
        if known.get(sample.path) != (now, details(sample))
    }


def add_embeddings(writer: Writer, folder: Path, known: States, skips: Skips) -> set[str]:
    """Adds ready-made vectors, and returns the paths of their pictures."""
    paths: set[str] = set()
    with progress("Importing", unit="vectors") as bar:
        for sample, vector in _unit_vectors(folder):
            bar.update()
            if sample.path in paths:
                skips.add(f"{folder}/{sample.path}", "an earlier vector has the same image_path")
            elif not np.isfinite(vector[0]):
                skips.add(sample.path, "its vector is zero or not a number")
            else:
                paths.add(sample.path)
                digest = digest_of(vector.tobytes())
                if not writer.knows(digest):
                    writer.add_vector(digest, vector)
                addition = Addition(sample, str(folder), READY_MADE + digest.hex(), digest)
                if known.get(sample.path) != (addition.stamp, details(sample)):
                    writer.add_picture(addition)
    return paths


def _unit_vectors(folder: Path) -> Iterator[tuple[Sample, np.ndarray]]:
    """A vector that cannot be scaled to length one comes out as all NaN."""
    for samples, vectors in embeddings.read_parts(folder):
        for start in range(0, len(samples), _ROWS_AT_ONCE):
            block = np.array(vectors[start : start + _ROWS_AT_ONCE], dtype=np.float32)
            lengths = np.linalg.norm(block, axis=1, keepdims=True)
            block /= np.where(np.isfinite(lengths) & (lengths > 0), lengths, np.nan)
            yield from zip(samples[start : start + _ROWS_AT_ONCE], block.astype(np.float16), strict=True)


def _stamp(sample: Sample) -> str:
    try:
        return stamp(sample.location.file)
    except (OSError, ValueError):
        return ""  # Reading it will say why.
