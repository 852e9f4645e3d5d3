"""The samples of a source, which may be far too many to list."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

from mmretrieval.data.parallel import map_ahead
from mmretrieval.data.remote import is_remote
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.shard_lists import read_shards
from mmretrieval.data.shards import read_shard
from mmretrieval.data.sources import read_samples, shard_names
from mmretrieval.errors import UserError

WINDOW = 4
"""How many shards of a large corpus are open, and shuffled together, at a time."""
LISTED_WHOLE = 32
"""A corpus of up to this many plain local shards is listed at the start, counted exactly, and shuffled as one."""

Piece = str | Sequence[Sample]
"""A shard that has not been opened, or samples that are listed already."""


@dataclass(frozen=True)
class Corpus:
    pieces: Sequence[Piece]
    known: Sequence[Sample]
    """All samples of a small corpus, and those of a few shards of a large one."""
    size: int
    """The number of samples, which for a large corpus is estimated from the known ones."""
    left_out: frozenset[str] = frozenset()

    @classmethod
    def open(cls, parts: Sequence[str], skips: Skips, *, whole: bool = False) -> Self:
        """`parts` come from `source_parts`. `whole` lists every shard, however many there are."""
        names = {part: shard_names(part) for part in parts}
        loose = [part for part, shards in names.items() if shards is None]
        shards = list(dict.fromkeys(shard for shards in names.values() for shard in shards or ()))
        # Shuffling across many shards that must be fetched or unpacked would overrun the cache.
        plain = all(shard.endswith(".tar") and not is_remote(shard) for shard in shards)
        small = whole or len(shards) <= (LISTED_WHOLE if plain else WINDOW)
        probes = shards if small else random.Random(0).sample(shards[:-1], WINDOW)  # The last is often short.

        listed, probed = read_samples(loose, skips) if loose else [], _list(probes, skips)
        if not listed and not probed:
            raise UserError(f"There are no pictures in {parts[0]}; give a folder of pictures, a table or shards.")
        if small:
            return cls.of(listed + probed)
        size = len(listed) + len(shards) * len(probed) // WINDOW
        return cls([*shards, listed] if listed else shards, listed + probed, size)

    @classmethod
    def of(cls, samples: Sequence[Sample]) -> Self:
        return cls([samples], samples, len(samples))

    def keeping(self, usable: Sequence[Sample]) -> Self:
        """`usable` are some of the known samples. As large a share of the unknown ones is taken to be usable."""
        if self.size == len(self.known):
            return self.of(usable)
        return replace(self, known=usable, size=self.size * len(usable) // len(self.known))

    def without(self, samples: Iterable[Sample]) -> Self:
        paths = frozenset(sample.path for sample in samples)
        known = [sample for sample in self.known if sample.path not in paths]
        return replace(self, known=known, size=self.size - len(self.known) + len(known), left_out=paths)

    def read(self, pieces: Sequence[Piece], skips: Skips) -> list[Sample]:
        return [sample for sample in _list(pieces, skips) if sample.path not in self.left_out]


def _list(pieces: Sequence[Piece], skips: Skips) -> list[Sample]:
    shards = [piece for piece in pieces if isinstance(piece, str)]
    listed = [sample for piece in pieces if not isinstance(piece, str) for sample in piece]
    if any(map(is_remote, shards)):  # Threads are enough to wait for downloads.
        return [*chain.from_iterable(map_ahead(lambda shard: list(read_shard(shard, skips)), shards)), *listed]
    return [*read_shards(shards, skips), *listed]
