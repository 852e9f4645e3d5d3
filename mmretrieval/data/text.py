"""Text files as people save them."""

import csv
import io
import json
import os
import re
import unicodedata
from pathlib import PurePath

from mmretrieval.errors import UserError, reason
from mmretrieval.files import StrPath, absolute

ENCODING_VARIABLE = "MMRETRIEVAL_ENCODING"

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")
_LIST_HEADING = re.compile(r"labels?|class|classes|class[ _]?names?|names?|category|templates?", re.IGNORECASE)
_ABOVE_A_HEADER = re.compile(r"$|#|sep=|```")


def decode(data: bytes) -> str:
    """Reads Unicode, or the one other encoding that the user has named. Raises `ValueError` with cause and fix.

    No other is guessed: the same bytes are `kuş` in Turkey and `kuþ` in Iceland, and labels are too short to tell.
    """
    other = os.environ.get(ENCODING_VARIABLE)
    try:
        return data.decode(_unicode_or(other, data) if other else json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(
            f"line {line} is not {error.encoding.upper()} text; save the file as UTF-8, "
            f"or set {ENCODING_VARIABLE} to its encoding, such as windows-1252 or gb18030"
        ) from error


def _unicode_or(other: str, data: bytes) -> str:
    import chardet

    try:
        found = chardet.detect(data, include_encodings=[*_UNICODE, other], no_match_encoding=other, max_bytes=1 << 40)
    except ValueError as error:
        raise UserError(f"{ENCODING_VARIABLE} is {other!r}, which is no encoding; use one such as gb18030.") from error
    return found["encoding"] or other


def tidy(text: str) -> str:
    """A caption or label on one line, spelled so that those which look the same are equal.

    macOS keeps accents apart from their letters, exports pad with NULs, and joined files keep their byte-order marks.
    """
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").replace("\ufeff", "").split())


def lines(text: str) -> tuple[str, ...]:
    """The lines that hold something, tidied."""
    return tuple(filter(None, map(tidy, re.split(r"[\r\n]", text))))


def read_text(path: StrPath) -> str:
    try:
        return decode(absolute(path).read_bytes())
    except ValueError as error:
        raise UserError(f"Cannot read {path}: {reason(error)}.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path} ({reason(error)}); give the path of a text file.") from error


def read_lines(path: StrPath) -> list[str]:
    """A list of labels or templates: one a line, a table's column, or a JSON list."""
    parse = {".csv": _column, ".tsv": _column, ".json": _json_list}.get(PurePath(path).suffix.lower(), lines)
    try:
        entries = [entry for entry in map(tidy, parse(read_text(path))) if entry and not entry.startswith("```")]
    except (ValueError, csv.Error) as error:
        raise UserError(f"Cannot read the list {path} ({reason(error)}); write one entry on each line.") from error
    if not entries:
        raise UserError(f"{path} is empty; write one entry on each line.")
    return entries


def _column(text: str) -> tuple[str, ...]:
    """The column under a heading such as `label`, or else the table's only one."""
    rows = _cells(text)
    for number, row in enumerate(rows[:10]):
        named = [column for column, cell in enumerate(row) if _LIST_HEADING.fullmatch(cell)]
        # In the midst of a list, `name` is a label.
        if len(named) == 1 and (not number or _ABOVE_A_HEADER.match("".join(rows[number - 1]))):
            body = [cells for cells in rows[number + 1 :] if len(cells) > named[0]]
            if not any(any(cells[len(row) :]) for cells in body):
                return tuple(cells[named[0]] for cells in body)
    if wide := next((row for row in rows if sum(map(bool, row)) > 1), None):
        raise ValueError(f"it has several columns, as in {' | '.join(wide)}, and not just one called label")
    return tuple(map("".join, rows))


def _cells(text: str) -> list[list[str]]:
    """A separator that is missing from half the rows is part of their text, as in `dog, small`."""
    for separator in "\t;,\x1f":
        rows = [list(map(tidy, row)) for row in csv.reader(io.StringIO(text, newline=""), delimiter=separator)]
        if 2 * sum(len(row) > 1 for row in rows) > sum(map(bool, rows)):
            break
    return rows


def _json_list(text: str) -> tuple[str, ...]:
    entries = json.loads(text)
    if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
        raise ValueError("it is not a JSON list of strings")
    return tuple(entries)
