"""Dropping pictures that have left their source, but not those that are only out of reach."""

import os
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path

from mmretrieval.data.sample import Skips
from mmretrieval.index.catalogue import Catalogue, Place
from mmretrieval.index.filters import folders_above

FEW = 20
"""So many pictures may be out of reach without being taken for a drive."""
_HANDFUL = 5
"""So many may vanish even if they are most of their source."""
_HELD = "of its pictures are missing, as if a drive were offline, so they stay in the index until you add --prune"


class Remover:
    def __init__(
        self, catalogue: Catalogue, skips: Skips, named: Iterable[str], found: set[str], old_rows: int, *, prune: bool
    ) -> None:
        """For a run that `named` these sources, `found` these paths in them, and began with `old_rows` vectors."""
        self._catalogue, self._skips, self._old_rows, self._prune = catalogue, skips, old_rows, prune
        self._others = set(catalogue.sources()).difference(named)
        self._unlisted = skips.reasons.keys() - found
        self.held = catalogue.held_sources()

    def remove(self, missing: Mapping[str, Collection[str]]) -> int:
        """`missing` has, by source, the paths that the run did not find or could not read."""
        removed = 0
        for source, paths in missing.items():
            # A part of this source may have been indexed under another name.
            inside = self._absent(self._catalogue.places_below(source)) if self._others else []
            gone = self._in_view([*paths, *inside])
            if not self._prune and self._looks_offline(source, gone):
                self._skips.add(source, f"{len(gone):,} {_HELD}")
                self.held.add(source)
            else:
                self.held.discard(source)
                removed += self._catalogue.remove(gone)
        moved = self._absent(self._catalogue.earlier_places(missing)) if self._others else []
        return removed + self._catalogue.remove(self._in_view(moved))

    def _absent(self, places: Iterable[Place]) -> list[str]:
        return [place.path for place in places if place.source in self._others and not os.path.lexists(place.file)]

    def _in_view(self, paths: list[str]) -> list[str]:
        """Leaves out those in a folder that could not be listed."""
        return [path for path in paths if self._unlisted.isdisjoint(folders_above(path))]

    def _looks_offline(self, source: str, gone: list[str]) -> bool:
        """Whether most of a source is lost, or a folder in it is now as empty as the place of an unmounted drive."""

        @cache
        def emptied(folder: Path) -> bool:
            if folder.is_dir():
                return not any(folder.glob("*"))
            return folder.is_symlink() or (folder != folder.parent and emptied(folder.parent))

        catalogue = self._catalogue
        if (lost := catalogue.count_lost(gone)) <= _HANDFUL:
            return False
        # New pictures do not count, now or in the next run: they may be those of another drive in the same place.
        return (
            source in self.held
            or lost > catalogue.count_vectors_of(source, self._old_rows) / 2
            or catalogue.count_lost(path for path in gone if emptied(Path(path).parent)) > FEW
        )
