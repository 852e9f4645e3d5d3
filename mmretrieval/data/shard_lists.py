"""Listing many shards at once. One core parses headers more slowly than a GPU embeds the pictures behind them."""

from collections.abc import Iterator, Mapping, Sequence

from mmretrieval.data.sample import Sample, Skips
from mmretrieval.data.shards import read_shard
from mmretrieval.data.storage import DamagedShardError
from mmretrieval.data.workers import map_in_workers
from mmretrieval.errors import UnreadableError

_FEW = 4


class QuietSkips(Skips):
    """For a part of a job, whose skips are logged once they join the whole job's."""

    NAMED = 0


def add_skips(reasons: Mapping[str, str], skips: Skips) -> None:
    for path, reason in reasons.items():
        skips.add(path, reason)


def read_shards(shards: Sequence[str], skips: Skips, *, in_workers: bool = False) -> Iterator[Sample]:
    """`read_shard` for each in turn. More than a few are always read in workers."""
    apart = in_workers or len(shards) > _FEW
    for listing in map_in_workers(_list, shards, chunk=1, name=str) if apart else map(_list, shards):
        if isinstance(listing, UnreadableError):
            raise DamagedShardError(listing.path, listing.reason)
        samples, reasons = listing
        add_skips(reasons, skips)
        yield from samples


def _list(shard: str) -> tuple[list[Sample], dict[str, str]]:
    skips = QuietSkips()
    return list(read_shard(shard, skips)), skips.reasons
