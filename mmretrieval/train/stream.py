"""The order in which samples are trained on. It never ends, so no rank runs dry, and it resumes from any point."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from mmretrieval.data.parallel import batched, map_ahead
from mmretrieval.data.sample import Sample, Skips
from mmretrieval.errors import UserError
from mmretrieval.train.corpus import WINDOW, Corpus

Position = Sequence[Sequence[int]]
"""For each corpus: the window it is in, the samples drawn from that window, and those drawn in all."""


class Draw(NamedTuple):
    sample: Sample
    seed: str
    """Decides this draw's captions and crop."""
    position: Position
    """Where the stream goes on after this draw."""


@dataclass(frozen=True)
class Stream:
    corpora: Sequence[Corpus]
    weights: Sequence[float]
    """Each corpus's share of the draws."""
    seed: int
    skips: Skips
    rank: int = 0
    ranks: int = 1

    @property
    def size(self) -> int:
        """The samples in an epoch."""
        return sum(corpus.size for corpus in self.corpora)

    def draws(self, position: Position | None = None) -> Iterator[Draw]:
        """This rank's samples, from the start or from an earlier draw's position."""
        position = position or [(0, 0, 0)] * len(self.corpora)
        if all(len(corpus.pieces) >= WINDOW * self.ranks for corpus in self.corpora):
            # With shards enough for all, each rank fetches only its own.
            return self._mixed(position, slice(self.rank, None, self.ranks))
        rounds = batched(self._mixed(position, slice(None)), self.ranks)
        return (dealt[self.rank]._replace(position=dealt[-1].position) for dealt in rounds)

    def _mixed(self, start: Position, share: slice) -> Iterator[Draw]:
        """Always draws from the corpus that is furthest behind its weight, so that every batch has the same mix."""
        position = list(start)
        feeds = [self._shuffled(corpus, share, *at[:2]) for corpus, at in zip(self.corpora, start, strict=True)]
        while True:
            turn = min(range(len(feeds)), key=lambda which: (position[which][2] + 0.5) / self.weights[which])
            sample, window, offset = next(feeds[turn])
            position[turn] = (window, offset + 1, position[turn][2] + 1)
            yield Draw(sample, f"{self.seed}/{window}/{offset}", tuple(position))

    def _shuffled(self, corpus: Corpus, share: slice, first: int, skip: int) -> Iterator[tuple[Sample, int, int]]:
        """Each sample with its window and its place in that. Windows are numbered on from epoch to epoch."""
        per_epoch = -(-len(corpus.pieces[share]) // WINDOW)

        def read(window: int) -> list[Sample]:
            epoch, place = divmod(window, per_epoch)
            pieces = list(corpus.pieces)
            random.Random(f"{self.seed}/epoch {epoch}").shuffle(pieces)
            samples = corpus.read(pieces[share][place * WINDOW : (place + 1) * WINDOW], self.skips)
            random.Random(f"{self.seed}/window {window}").shuffle(samples)
            return samples

        empty = 0
        for window, samples in enumerate(map_ahead(read, count(first), workers=1), first):
            empty = 0 if samples else empty + 1
            if empty > 2 * per_epoch:
                raise UserError("A training source has no pictures but the validation pictures; give it others.")
            for offset in range(skip if window == first else 0, len(samples)):
                yield samples[offset], window, offset
