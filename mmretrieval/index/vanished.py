"""Dropping pictures that have left their source, but not those that are only out of reach."""

import logging
import os
from collections.abc import Collection
from functools import cache
from pathlib import Path

from mmretrieval.data.sample import Skips
from mmretrieval.index.catalogue import Catalogue

log = logging.getLogger(__name__)

_FEW = 20
"""So many pictures may always vanish from a source without anyone being asked."""


def remove_vanished(
    catalogue: Catalogue, source: str, before: Collection[str], present: set[str], skips: Skips, *, prune: bool
) -> int:
    """`before` are the paths that the source had, and `present` those that this run found in any source."""
    unlisted = tuple(path + os.sep for path in skips.reasons.keys() - present)
    missing = [path for path in before if path not in present]
    # A folder that moved here, or a part of this one, may have been indexed under another name.
    related = (entry.sample for entry in catalogue.related_to(source))
    missing += [sample.path for sample in related if not os.path.lexists(sample.location.file)]
    gone = [path for path in missing if not path.startswith(unlisted)]
    gone += [path for path in before if path in present and path in skips.reasons]  # There, but no longer readable.
    if not prune and len(gone) > _FEW and _looks_offline(catalogue, gone, len(before)):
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
    return catalogue.count_lost(gone) > max(_FEW, before / 2) or catalogue.count_lost(unmounted) > _FEW
