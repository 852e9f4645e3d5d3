"""Holding out a validation part."""

import random

from mmretrieval.data.pictures import read_picture
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.storage import digest_of
from mmretrieval.data.workers import map_readable_in_workers
from mmretrieval.errors import UserError
from mmretrieval.progress import progress


def hold_out(samples: list[Sample], fraction: float, seed: int, skips: Skips) -> tuple[list[Sample], list[Sample]]:
    """Splits into (training, validation), in the samples' order. Copies of one picture stay on the same side."""
    digests = list(map_readable_in_workers(_pixel_digest, progress("Splitting", samples, unit="pictures"), skips))
    distinct = sorted({digest for _, digest in digests})
    if len(distinct) < 2:
        raise UserError("Holding out a validation part needs at least two different pictures; add more.")
    count = min(max(1, round(fraction * len(distinct))), len(distinct) - 1)
    held = set(random.Random(seed).sample(distinct, count))
    return (
        [sample for sample, digest in digests if digest not in held],
        [sample for sample, digest in digests if digest in held],
    )


def _pixel_digest(sample: Sample) -> bytes:
    """The same for files that differ only in their metadata."""
    return digest_of(read_picture(sample, at_least=32).tobytes())
