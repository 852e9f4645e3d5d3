"""Which of a batch's vectors belong together. Every loss works on these, whatever kind of pairs the recipe names."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

SCORES_AT_ONCE = 1 << 20
"""On a CPU. A GPU needs larger pieces to stay busy."""


class Side(NamedTuple):
    """Pictures or texts. The sides of two batches join field by field."""

    vectors: Tensor
    """Unit vectors [m, dimension], in the order of their examples."""
    ids: Tensor
    """[m], equal for copies of a picture or of a text."""
    counts: Tensor
    """[n]: how many of the vectors each example has."""

    @property
    def owners(self) -> Tensor:
        """[m]: each vector's example."""
        return torch.repeat_interleave(self.counts, output_size=len(self.ids))


class Comparison(NamedTuple):
    """Anchors, each of which should be nearer to its positives among the items than to its negatives."""

    anchors: Tensor
    """[a, dimension]"""
    items: Tensor
    """[b, dimension]"""
    owners: Tensor
    """[a]: each anchor's example."""
    positives: tuple[Tensor, Tensor]
    """The anchor's row and the item's row of each true pair."""
    negatives: Callable[[slice], Tensor]
    """Some anchors' rows to bool [rows, b]. A function, because the whole table may be too large to hold."""


def row_slices(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    """Cuts a table [rows, width] into pieces of a bounded size."""
    step = max(1, SCORES_AT_ONCE * (1 if device.type == "cpu" else 64) // width)
    return (slice(start, start + step) for start in range(0, rows, step))


def pictures_with_captions(images: Side, texts: Side) -> list[Comparison]:
    """In both directions. A picture and a caption are no negatives if the batch pairs them, or copies, anywhere."""
    rows = texts.owners, torch.arange(len(texts.ids), device=texts.ids.device)
    return [_linked(images, texts, rows), _linked(texts, images, rows[::-1])]


def within_groups(side: Side, groups: Tensor, keys: Tensor, key_groups: Tensor) -> list[Comparison]:
    """Each vector against the others. Those of a group, such as a person or a picture's views, belong together.

    `keys` are the vectors again, perhaps from a momentum encoder, and then any earlier ones, which serve as negatives.
    A copy in the batch is no negative, whatever its group.
    """
    order = groups.argsort(stable=True)
    first, end = (torch.searchsorted(groups[order], groups, right=right) for right in (False, True))
    anchors = torch.repeat_interleave(end - first)
    steps = torch.arange(len(anchors), device=groups.device) - torch.searchsorted(anchors, anchors)
    items = order[first[anchors] + steps]
    positives = anchors[anchors != items], items[anchors != items]
    key_ids = torch.cat([side.ids, side.ids.new_full((len(keys) - len(side.ids),), -1)])

    def negatives(rows: slice) -> Tensor:
        return (groups[rows, None] != key_groups) & (side.ids[rows, None] != key_ids)

    return [Comparison(side.vectors, keys, side.owners, positives, negatives)]


def queries_with_verdicts(images: Side, texts: Side) -> list[Comparison]:
    """Each example's pictures end with a good and a bad one. A third before them is its query, or else its text is."""
    bad = images.counts.cumsum(0) - 1
    examples = torch.arange(len(bad), device=bad.device)
    query = torch.where(images.counts == 3, bad - 2, len(images.ids) + examples)
    anchors = torch.cat([images.vectors, texts.vectors])[query]
    items = images.vectors[torch.cat([bad - 1, bad])]
    bad_column = torch.arange(len(items), device=bad.device) - len(bad)
    return [Comparison(anchors, items, examples, (examples, examples), lambda rows: examples[rows, None] == bad_column)]


def _linked(anchors: Side, items: Side, positives: tuple[Tensor, Tensor]) -> Comparison:
    # Each id becomes the place of its first copy in sorted order. Unlike `unique`, this never waits for a GPU.
    item_ids = torch.searchsorted(items.ids.sort().values, items.ids)
    anchor_links, item_links = anchors.ids[positives[0]], item_ids[positives[1]]

    def negatives(rows: slice) -> Tensor:
        linked = (anchors.ids[rows, None] == anchor_links).float()
        return linked.new_zeros(len(linked), len(item_ids)).index_add_(1, item_links, linked)[:, item_ids] == 0

    return Comparison(anchors.vectors, items.vectors, anchors.owners, positives, negatives)
