"""Getting a vector for each new picture: from the model, or from a copy."""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from mmretrieval.data.sample import Sample, Skips, pool
from mmretrieval.data.storage import content_digest
from mmretrieval.data.workers import map_readable_in_workers
from mmretrieval.encode.model import Model
from mmretrieval.errors import UserError
from mmretrieval.files import stamp
from mmretrieval.index.catalogue import Addition, Entry, details
from mmretrieval.index.dates import identify
from mmretrieval.index.writer import Writer
from mmretrieval.progress import progress

States = dict[str, tuple[str, str]]


def add_pictures(
    writer: Writer,
    sources: dict[str, list[Sample]],
    known: States,
    model: Model,
    skips: Skips,
    on_progress: Callable[[int, int], None],
) -> set[str]:
    """Adds the samples that are new or changed, and returns the paths of those that could not be read.

    Content that the index has seen before is not embedded again.
    """
    changed = _changed(sources, known)
    left = set(changed)
    on_progress(0, len(changed))
    if not changed:
        return left
    bar = progress("Indexing", total=len(changed), unit="pictures")
    digests: dict[str, bytes] = {}
    waiting: dict[bytes, list[Addition]] = {}

    def add(additions: list[Addition], vectors: dict[bytes, np.ndarray]) -> None:
        writer.add(additions, vectors)
        left.difference_update(addition.sample.path for addition in additions)
        bar.update(len(additions))
        on_progress(int(bar.n), len(changed))

    def unseen() -> Iterator[Sample]:
        samples = (sample for sample, _, _ in changed.values())
        for sample, (digest, taken) in map_readable_in_workers(identify, samples, skips):
            addition = Addition(*changed[sample.path], digest, taken)
            if digest in waiting:
                waiting[digest].append(addition)
            elif writer.knows(digest):
                add([addition], {})
            else:
                digests[sample.path], waiting[digest] = digest, [addition]
                yield sample

    with bar:
        pending = unseen()
        if (first := next(pending, None)) is None:
            return left
        model.warm_up()
        bar.unpause()  # Loading is no part of the rate.
        for sample, vector in model.stream_samples(chain([first], pending), skips):
            digest = digests.pop(sample.path)
            if _stamp(sample) == waiting[digest][0].stamp:
                add(waiting.pop(digest), {digest: vector})
            else:
                skips.add(sample.path, "it changed while it was being read")
    for original, *copies in waiting.values():
        for copy in copies:
            skips.add(copy.sample.path, skips.reasons[original.sample.path])
    return left


def is_intact(entry: Entry) -> bool:
    """Whether the picture's bytes are still there as they were indexed."""
    try:
        return _stamp(entry.sample) == entry.stamp or content_digest(entry.sample) == entry.digest
    except UserError:
        return False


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


def _stamp(sample: Sample) -> str:
    try:
        return stamp(sample.location.file)
    except (OSError, ValueError):
        return ""  # Reading it will say why.
