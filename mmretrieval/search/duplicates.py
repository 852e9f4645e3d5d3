"""Groups of identical and near-identical pictures. Nothing here changes a file."""

import logging
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mmretrieval.data.parallel import batched
from mmretrieval.data.workers import map_in_workers
from mmretrieval.errors import UserError
from mmretrieval.index.catalogue import READY_MADE, Entry
from mmretrieval.index.filters import Filter
from mmretrieval.index.ingest import is_intact
from mmretrieval.index.snapshot import Snapshot
from mmretrieval.progress import progress
from mmretrieval.search.likeness import likeness, miniature
from mmretrieval.search.pairs import near_pairs

log = logging.getLogger(__name__)

SUSPECT = 0.8
"""The cosine from which two pictures' pixels are compared."""
ALIKE = 0.95
"""The likeness from which they are duplicates."""
CERTAIN = 0.99
"""The cosine that decides where pixels cannot be had."""

_PAIRS_A_READING = 20_000
_PAIRS_AT_ONCE = 64
_ROUNDING = 1e-3

Group = list[tuple[float, Entry]]
"""Files, oldest entry first, each with its cosine to the first."""


def find_duplicates(snapshot: Snapshot, threshold: float | None, filter: Filter) -> list[Group]:
    """The largest groups first. With a `threshold`, that cosine alone decides, and no picture is decoded."""
    if threshold is not None and not 0 < threshold <= 1:
        raise UserError(f"The threshold {threshold} is no cosine of similar pictures; give one such as 0.95.")
    rows = snapshot.live_rows(filter)
    least = SUSPECT if threshold is None else min(threshold, 1 - _ROUNDING)
    pairs, cosines = near_pairs(snapshot.vectors, rows, least)
    if threshold is None:
        pairs = pairs[_confirmed(snapshot, rows[pairs], cosines)]
    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(rows), len(rows)))
    _, components = connected_components(graph, directed=False)
    repeated = (np.bincount(components)[components] > 1) | np.isin(rows, snapshot.store.catalogue.copied_rows())
    component_of = dict(zip(rows[repeated].tolist(), components[repeated].tolist(), strict=True))
    groups: dict[int, list[Entry]] = {}
    for entry in snapshot.store.catalogue.by_rows(list(component_of), filter.condition()):
        groups.setdefault(component_of[entry.row], []).append(entry)
    found = sorted((group for group in groups.values() if len(group) > 1), key=len, reverse=True)
    _warn_if_stale(chain.from_iterable(found))
    return [_scored(snapshot, group) for group in found]


def _warn_if_stale(entries: Iterable[Entry]) -> None:
    """Someone who trusts the list could delete a picture's last copy."""
    if stale := [entry for entry in entries if entry.stamp != READY_MADE and not is_intact(entry)]:
        log.warning(
            "%s of these files, such as %s, are missing or have changed; run index before you delete their copies.",
            f"{len(stale):,}",
            stale[0].sample.path,
        )


def _confirmed(snapshot: Snapshot, pairs: np.ndarray, cosines: np.ndarray) -> np.ndarray:
    """bool [n]: whether the pictures of each pair of rows [n, 2] are the same but for size, quality and rim."""
    confirmed, unread = cosines >= CERTAIN, set()
    with progress("Checking", total=len(pairs), unit="pairs") as bar:
        for start in range(0, len(pairs), _PAIRS_A_READING):
            some = dict(enumerate(pairs[start : start + _PAIRS_A_READING].tolist(), start))
            rows = {row for pair in some.values() for row in pair}
            small = _miniatures(snapshot, rows)
            unread |= rows - small.keys()
            readable = [place for place, pair in some.items() if all(row in small for row in pair)]
            for places in batched(readable, _PAIRS_AT_ONCE):
                first, second = (np.stack([small[some[place][side]] for place in places]) for side in (0, 1))
                confirmed[places] = likeness(first, second) >= ALIKE
            bar.update(len(some))
    if unread:
        log.warning(
            "%s of the pictures could not be read, so their vectors had to reach a cosine of %s, which misses most "
            "resized copies; a lower --threshold finds more.",
            f"{len(unread):,}",
            CERTAIN,
        )
    return confirmed


def _miniatures(snapshot: Snapshot, rows: set[int]) -> dict[int, np.ndarray]:
    samples = {entry.row: entry.sample for entry in reversed(snapshot.store.catalogue.by_rows(list(rows)))}
    results = zip(samples, map_in_workers(miniature, samples.values()), strict=True)
    return {row: result.copy() for row, result in results if isinstance(result, np.ndarray)}


def _scored(snapshot: Snapshot, entries: Sequence[Entry]) -> Group:
    vectors = snapshot.vectors[[entry.row for entry in entries]].astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return list(zip((vectors @ vectors[0]).tolist(), entries, strict=True))
