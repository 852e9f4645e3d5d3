"""Listing many shards at once. One core parses headers more slowly than a GPU embeds the pictures behind them."""

from collections.abc import Iterator, Sequence

from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.shards import read_shard
from mmretrieval.data.storage import DamagedShardError
from mmretrieval.data.workers import map_in_workers
from mmretrieval.errors import UnreadableError

_FEW = 4


def read_shards(shards: Sequence[str], skips: Skips) -> Iterator[Sample]:
    """`read_shard` for each in turn."""
    listings = map(_list, shards) if len(shards) <= _FEW else map_in_workers(_list, shards, chunk=1, name=str)
    for listing in listings:
        if isinstance(listing, UnreadableError):
            raise DamagedShardError(listing.path, listing.reason)
        samples, reasons = listing
        for path, reason in reasons.items():
            skips.add(path, reason)
        yield from samples


class QuietSkips(Skips):
    """For a part of a job, whose skips are logged once they join the whole job's."""

    NAMED = 0


def _list(shard: str) -> tuple[list[Sample], dict[str, str]]:
    skips = QuietSkips()
    return list(read_shard(shard, skips)), skips.reasons
