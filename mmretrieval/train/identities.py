"""Batches of P identities with K pictures each, and holding identities out."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, cycle

from mmretrieval.data.sample import Sample
from mmretrieval.errors import UserError
from mmretrieval.train.corpus import Corpus
from mmretrieval.train.examples import group_of
from mmretrieval.train.stream import Stream
from mmretrieval.train.twins import twin_of

CONFUSERS = 8
"""How many of an identity's nearest others may be drawn to join it."""


def by_identity(samples: Iterable[Sample]) -> dict[int, list[Sample]]:
    """In rising order of group, which is an identity's number everywhere."""
    identities = defaultdict(list)
    for sample in samples:
        identities[group_of(str(sample.label))].append(sample)
    return dict(sorted(identities.items()))


def hold_out_identities(samples: Sequence[Sample], share: float, most: int, seed: int) -> list[Sample]:
    """All pictures of about `share` of the identities that have several, and of at least two."""
    repeated = [pictures for pictures in by_identity(samples).values() if len(pictures) > 1]
    if len(repeated) < 4:
        raise UserError(
            f"Holding out a validation part needs four identities with several pictures, and there are "
            f"{len(repeated)}; add more, or give --val-data."
        )
    held: list[Sample] = []
    wanted = max(2, round(share * len(repeated)), min(len(repeated) // 4, 8))
    for number, pictures in enumerate(random.Random(seed).sample(repeated, wanted)):
        if number < 2 or len(held) < most:
            held += pictures
    return held


@dataclass(frozen=True)
class IdentityStream(Stream):
    """Of one corpus that is listed whole. A batch depends only on the seed, its number and the neighbours."""

    batch_size: int = 64
    """Over all ranks."""
    per_identity: int = 4
    twins: float = 0.0
    """The share of the drawn identities that bring a twin, in place of a neighbour."""
    neighbours: Sequence[Sequence[int]] = field(default_factory=list)
    """For each identity, the ones that the model confuses it with. Empty without offline mining."""

    @cached_property
    def identities(self) -> dict[int, list[Sample]]:
        return by_identity(self.corpora[0].known)

    def _shuffled(self, corpus: Corpus, share: slice, first: int, skip: int) -> Iterator[tuple[Sample, int, int]]:
        pictures = list(self.identities.values())
        repeated = [number for number, own in enumerate(pictures) if len(own) > 1]
        for window in count(first):
            batch = self._batch(pictures, repeated, random.Random(f"{self.seed}/batch {window}"))
            for offset in range(skip if window == first else 0, len(batch)):
                yield batch[offset], window, offset

    def _batch(self, pictures: list[list[Sample]], repeated: list[int], chance: random.Random) -> list[Sample]:
        """An identity with one picture is no anchor, so it comes only as a neighbour or when the others run out."""
        chosen: dict[int | str, list[Sample]] = {}
        for identity in chance.sample(repeated, min(len(repeated), self.batch_size)):
            chosen[identity] = own = pictures[identity]
            if self.twins and chance.random() < self.twins:
                chosen[f"twin of {identity}"] = twin_of(chance.sample(own, min(len(own), self.per_identity)), chance)
            elif self.neighbours:
                neighbour = chance.choice(self.neighbours[identity])
                chosen[neighbour] = pictures[neighbour]
        for identity in chance.sample(range(len(pictures)), min(len(pictures), self.batch_size)):
            chosen[identity] = pictures[identity]
        batch: list[Sample] = []
        unused: dict[int | str, list[Sample]] = {}
        for name, own in cycle(chosen.items()):
            if len(batch) >= self.batch_size:
                break
            if not unused.get(name):
                unused[name] = chance.sample(own, min(len(own), self.batch_size))
            batch += unused[name][: self.per_identity]
            del unused[name][: self.per_identity]
        return batch[: self.batch_size]
