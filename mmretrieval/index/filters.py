"""Which pictures a search may return."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from mmretrieval.errors import UserError
from mmretrieval.files import absolute

_DATE = re.compile(r"(\d{4})(?:-(\d\d)(?:-(\d\d))?)?", re.ASCII)
_FIELD = """instr(details, ?) AND EXISTS (
    SELECT 1 FROM json_each(details, '$.metadata') AS field WHERE field.key = ? AND (
        field.atom IN (?, ?)
        OR field.type = 'array' AND EXISTS (SELECT 1 FROM json_each(field.value) WHERE atom IN (?, ?))))"""


class Condition(NamedTuple):
    """SQL on the catalogue's `pictures`, with the values of its placeholders."""

    sql: str = "1"
    values: tuple[object, ...] = ()


@dataclass(frozen=True)
class Filter:
    """A picture passes if it meets everything that is given."""

    folder: str | None = None
    """A folder or shard, with all below it. A name that is not a path from here matches at any depth."""
    since: str | None = None
    until: str | None = None
    """The date taken, as `2019`, `2019-06` or `2019-06-30`. Both ends count. A picture without a date fails."""
    where: Mapping[str, str] = field(default_factory=dict)
    """Values of `label` or of metadata fields. A field that is a list must contain the value."""

    def __post_init__(self) -> None:
        for day in (self.since, self.until):
            if day is not None:
                _require_date(day)
        if self.since and self.until and self.since > self.until + "~":
            raise UserError(f"No date is both from {self.since} on and up to {self.until}; swap the two.")
        if self.folder is not None:
            _require_text(os.fspath(self.folder), "The folder", "surrogateescape")
        for name, value in self.where.items():
            _require_text(name, "A field's name")
            _require_text(str(value), f"The value for {name}")

    def __hash__(self) -> int:
        return hash((self.folder, self.since, self.until, frozenset(self.where.items())))

    def __bool__(self) -> bool:
        return bool(self.folder or self.since or self.until or self.where)

    def condition(self) -> Condition:
        parts = list(self._conditions())
        sql = " AND ".join(f"({part.sql})" for part in parts)
        return Condition(sql or "1", tuple(value for part in parts for value in part.values))

    def _conditions(self) -> Iterator[Condition]:
        if self.folder:
            yield _in_folder(os.fspath(self.folder))
        if self.since:
            yield Condition("taken >= ?", (self.since,))
        if self.until:
            yield Condition("taken < ?", (self.until + "~",))  # It sorts after every date-time that starts so.
        for name, value in self.where.items():
            yield _field_is(name, str(value))


def below(folder: str) -> Condition:
    """The paths that lie in this folder, at any depth."""
    prefix = os.fsencode(folder.rstrip(os.sep) + os.sep)
    return Condition("path >= ? AND path < ?", (prefix, prefix[:-1] + bytes([prefix[-1] + 1])))


def folders_above(path: str) -> Iterator[str]:
    """Nearest first. Unlike pathlib, it keeps an imported URL as it is written."""
    while path := path.rpartition(os.sep)[0]:
        yield path


def _in_folder(folder: str) -> Condition:
    as_written, as_path = below(folder), below(str(absolute(folder)))  # Imported paths may be relative, or URLs.
    if os.path.isabs(folder) or os.path.exists(absolute(folder)):  # noqa: PTH110, PTH117 - pathlib raises on long names
        return Condition(f"{as_written.sql} OR {as_path.sql}", as_written.values + as_path.values)
    inner = os.fsencode(os.sep + folder.rstrip(os.sep) + os.sep)
    return Condition(
        f"{as_written.sql} OR {as_path.sql} OR instr(path, ?)", (*as_written.values, *as_path.values, inner)
    )


def _field_is(name: str, text: str) -> Condition:
    spellings = (text, _as_number(text))
    values = (json.dumps(name), name, *spellings, *spellings)
    if name == "label":
        return Condition(f"json_extract(details, '$.label') = ? OR {_FIELD}", (text, *values))
    return Condition(_FIELD, values)


def _as_number(text: str) -> float | None:
    """What SQLite makes of a JSON number or truth value that is written so."""
    with suppress(ValueError):
        if abs(whole := int(text)) < 1 << 63:
            return whole
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return {"true": 1, "false": 0}.get(text.lower())


def _require_date(text: object) -> None:
    with suppress(ValueError):
        if isinstance(text, str) and (match := _DATE.fullmatch(text)):
            date(*(int(part or 1) for part in match.groups()))
            return
    raise UserError(f"{text!r} is not a date; write it as 2019, 2019-06 or 2019-06-30.")


def _require_text(text: str, what: str, errors: str = "strict") -> None:
    with suppress(UnicodeError):
        if text.strip() and b"\0" not in text.encode(errors=errors):
            return
    raise UserError(f"{what} in the filter is blank or not text; write it out, or leave it out.")
