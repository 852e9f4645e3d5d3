"""Holding out a validation part."""

import random

from mmretrieval.data.parallel import map_readable
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.storage import content_digest
from mmretrieval.errors import UserError
from mmretrieval.progress import progress


def hold_out(samples: list[Sample], fraction: float, seed: int, skips: Skips) -> tuple[list[Sample], list[Sample]]:
    """Splits into (training, validation), in the samples' order. Copies of one file stay on the same side."""
    digests = list(map_readable(content_digest, progress("Splitting", samples, unit="pictures"), skips))
    distinct = sorted({digest for _, digest in digests})
    if len(distinct) < 2:
        raise UserError("Holding out a validation part needs at least two different pictures; add more.")
    count = min(max(1, round(fraction * len(distinct))), len(distinct) - 1)
    held = set(random.Random(seed).sample(distinct, count))
    return (
        [sample for sample, digest in digests if digest not in held],
        [sample for sample, digest in digests if digest in held],
    )
