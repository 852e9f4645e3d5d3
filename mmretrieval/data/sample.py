"""What every source yields, and the record of what it could not."""

import logging
import math
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

from mmretrieval.data.text import tidy
from mmretrieval.errors import UnreadableError, UserError

log = logging.getLogger(__name__)

LABEL_COLUMNS = ("label", "class", "cls", "class_name", "category")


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

    def value(self, name: str) -> str:
        """A metadata field as text, or "" if there is none. Its name may be in any letter case, or be the label's."""
        wanted = column_name(name)
        for key in (name, *self.metadata):
            if key in self.metadata and column_name(key) == wanted:
                return tidy(as_text(self.metadata[key]))
        return (self.label or "") if wanted in LABEL_COLUMNS else ""

    def labelled_by(self, name: str | None) -> "Sample":
        """With that field as its label, if one is named."""
        return replace(self, label=self.value(name) or None) if name else self

    def merged(self, other: "Sample") -> "Sample":
        """What two rows or sources say about one picture. Captions are pooled, and otherwise the first one wins."""
        captions = (*self.captions, *(caption for caption in other.captions if caption not in self.captions))
        return replace(
            self, captions=captions, label=self.label or other.label, metadata=other.metadata | self.metadata
        )


def pool(samples: dict[str, Sample], sample: Sample) -> None:
    """Adds a sample to others, by path."""
    samples[sample.path] = samples[sample.path].merged(sample) if sample.path in samples else sample


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """`File Name` and `file-name` both mean `file_name`."""
    return re.sub(r"[ -]+", "_", tidy(heading).lower())


def as_text(value: Any) -> str:
    """A JSON value or a table's cell as text, which is empty if there is none."""
    if isinstance(value, float):  # pandas stores whole numbers as floats once one is missing, and that one as NaN.
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    return "" if value is None or isinstance(value, dict | bytes) else str(value).strip()


def as_captions(value: Any) -> tuple[str, ...]:
    """The captions in a field that holds one, or a list of them."""
    captions = value if isinstance(value, list) else [value]
    return tuple(filter(None, (tidy(as_text(caption)) for caption in captions)))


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
