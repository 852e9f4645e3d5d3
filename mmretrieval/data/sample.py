"""What every source yields, and the record of what it could not."""

import logging
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, NamedTuple

from mmretrieval.errors import UnreadableError, UserError

log = logging.getLogger(__name__)


class Location(NamedTuple):
    """Where a picture's bytes are: a whole file, or a stretch of an uncompressed shard."""

    file: str
    offset: int | None = None
    size: int | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """One picture, not yet read, with what its source says about it."""

    path: str
    """The name that users see: the file's absolute path, or `shard.tar/member.jpg`."""
    location: Location
    captions: tuple[str, ...] = ()
    label: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return PurePath(self.path).stem


class Skips:
    """The pictures and samples that a job left out, each with its reason."""

    NAMED = 100
    """How many are logged one by one. All are kept in `reasons`."""

    def __init__(self) -> None:
        self.reasons: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.reasons)

    def __bool__(self) -> bool:
        return True  # So that `skips or Skips()` keeps a caller's empty record.

    def add(self, path: str, reason: str) -> None:
        if path not in self.reasons and len(self) < self.NAMED:
            log.warning("Skipped %s: %s", path, reason)
        self.reasons[path] = reason

    def add_error(self, error: UnreadableError) -> None:
        self.add(error.path, error.reason)

    def finish(self, used: int) -> None:
        """Logs the count at the end of a job that used `used` pictures. A job that could use none has failed."""
        if not used:
            raise UserError(f"None of the pictures could be read ({len(self):,} skipped); check the files named above.")
        if self.reasons:
            unnamed = f"; the first {self.NAMED} are named above" if len(self) > self.NAMED else ""
            log.warning("Skipped %s in all%s.", f"{len(self):,}", unnamed)
