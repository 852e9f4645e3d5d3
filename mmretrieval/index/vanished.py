"""Dropping pictures that have left their source, but not those that are only out of reach."""

import logging
import os
from collections.abc import Collection
from functools import cache
from itertools import chain
from pathlib import Path

from mmretrieval.data.sample import Skips
from mmretrieval.index.catalogue import Catalogue

log = logging.getLogger(__name__)

FEW = 20
"""So many pictures may always vanish from a source without anyone being asked."""


def remove_vanished(
    catalogue: Catalogue, source: str, missing: Collection[str], present: set[str], skips: Skips, *, prune: bool
) -> int:
    """`missing` are the source's paths that this run did not find or could not read. `present` are all it found."""
    unlisted = tuple(path + os.sep for path in skips.reasons.keys() - present)
    # A folder that moved here, or a part of this one, may have been indexed under another name.
    related = (entry.sample for entry in catalogue.related_to(source))
    moved = [sample.path for sample in related if not os.path.lexists(sample.location.file)]
    gone = [path for path in chain(missing, moved) if not path.startswith(unlisted)]
    if not prune and len(gone) > FEW and _looks_offline(catalogue, gone, catalogue.picture_count(source)):
        log.warning(
            "%s pictures from %s are missing, as if a drive were offline, so they stay in the index; "
            "run again with --prune to remove them.",
            f"{len(gone):,}",
            source,
        )
        return 0
    catalogue.remove(gone)
    return len(gone)


def _looks_offline(catalogue: Catalogue, gone: list[str], before: int) -> bool:
    """Whether most of a source is lost, or a folder in it is now as empty as the place of an unmounted drive."""

    @cache
    def emptied(folder: Path) -> bool:
        if folder.is_dir():
            return not any(folder.glob("*"))
        return folder.is_symlink() or (folder != folder.parent and emptied(folder.parent))

    unmounted = [path for path in gone if emptied(Path(path).parent)]
    return catalogue.count_lost(gone) > max(FEW, before / 2) or catalogue.count_lost(unmounted) > FEW
