"""Turning CSV, TSV, JSON Lines, Parquet and COCO files into rows."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from mmretrieval.data.formats import SPREADSHEET_SUFFIXES, is_picture
from mmretrieval.data.sample import as_text, column_name
from mmretrieval.data.text import read_text
from mmretrieval.errors import UserError, reason
from mmretrieval.files import StrPath, absolute

Row = dict[str, Any]

PICTURE_COLUMNS = (
    *("filepath", "file_path", "image_path", "path", "file_name", "filename"),
    *("image", "image_name", "img", "picture", "photo", "file"),
)
_HEADER_SEARCH_ROWS = 50


def read_rows(table: StrPath, columns: Sequence[str] = PICTURE_COLUMNS) -> list[Row]:
    """The rows of a table that has some of `columns`, which are in lower case with underscores.

    Those are the rows' keys however the table spells them, and other headings stay as written. The cells of a CSV are
    text. Those of JSON and Parquet keep their types, and `as_text` makes text of them.
    """
    table = absolute(table)
    try:
        rows = _parse(table, columns)
        if not all(isinstance(row, dict) for row in rows):
            raise ValueError("each row must be an object with named fields")
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise UserError(f"Cannot read the table {table}: {reason(error)}.") from error
    headings = {heading for row in rows for heading in row}
    keys = {heading: name if (name := column_name(heading)) in columns else heading.strip() for heading in headings}
    return [{keys[heading]: cell for heading, cell in row.items() if keys[heading]} for row in rows]


def _parse(table: Path, columns: Sequence[str]) -> list[Any]:
    match table.suffix.lower():
        case ".parquet":
            import pyarrow.parquet

            with table.open("rb") as file:  # pyarrow cannot open a name that is not UTF-8.
                return pyarrow.parquet.ParquetFile(file).read().to_pylist()
        case ".json":
            return _json_rows(_json(read_text(table)))
        case ".jsonl" | ".ndjson":
            numbered = enumerate(io.StringIO(read_text(table), newline=None), 1)
            return [_json(line.strip(), number) for number, line in numbered if line.strip()]
        case suffix if suffix in SPREADSHEET_SUFFIXES:
            raise ValueError("it is a spreadsheet; save it as CSV UTF-8")
        case _:
            text = read_text(table).replace("\ufeff", "")  # Joined files keep their byte-order marks.
            return _rows_below(text, *_find_header(text, columns))


def _find_header(text: str, columns: Sequence[str]) -> tuple[int, list[str], str]:
    """The header's line number, cells and separator. It names more of the columns than a title such as `Photo` does."""
    best, header = (0, 0), None
    for number, line in enumerate(islice(io.StringIO(text, newline=""), _HEADER_SEARCH_ROWS), 1):
        if header and any(map(is_picture, re.split(r'[\s",;|]', line))):
            break  # The rows have begun, and their labels may be words such as `photo` and `text`.
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            fit = (len(set(map(column_name, cells)).intersection(columns)), len(cells))
            if fit[0] > best[0] or (header and header[0] == number and fit > best):
                best, header = fit, (number, cells, separator)
    if header is None:
        raise ValueError(f"no header names its columns; add one, with names such as {', '.join(columns[:4])}")
    return header


def _rows_below(text: str, skip: int, header: list[str], separator: str) -> list[Row]:
    while not header[-1].strip():
        header = header[:-1]
    no_rows = (header, ["```"])  # Joined files repeat their header, and a table pasted from Markdown ends in a fence.

    def parse(quoting: Any) -> dict[int, list[str]]:
        body = islice(io.StringIO(text, newline=""), skip, None)
        reader = csv.reader(body, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        numbered = ((skip + reader.line_num, cells) for cells in reader)
        return {number: cells for number, cells in numbered if any(map(str.strip, cells)) and cells not in no_rows}

    # Many who write tabs or bars never quote, so a quote there may be just a character. Then each line is a whole row.
    plain = parse(csv.QUOTE_NONE) if separator in "\t|" else {}
    may_be_plain = plain and all(len(cells) >= len(header) for cells in plain.values())
    try:
        rows = parse(csv.QUOTE_MINIMAL)
        rows = plain if may_be_plain and len(rows) < len(plain) else rows
    except csv.Error as error:
        if not may_be_plain:
            raise ValueError(f'its quotes do not pair up ({error}); write a quote inside a cell as ""') from error
        rows = plain
    for number, cells in rows.items():
        if any(map(str.strip, cells[len(header) :])):
            raise ValueError(f"line {number} has more cells than the header; quote any cell that holds {separator!r}")
    if repeated := [name for name, times in Counter(map(column_name, header)).items() if name and times > 1]:
        raise ValueError(f"it has two columns called {repeated[0]}; rename one, or give each caption its own row")
    blank = [""] * len(header)
    return [dict(zip(header, map(str.strip, cells + blank), strict=False)) for cells in rows.values()]


def _json(text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        forms = "a .json file holds one list or COCO object, and a .jsonl file one object a line"
        raise ValueError(f"line {line} is not JSON ({error.msg}); {forms}") from error


def _json_rows(document: Any) -> list[Row]:
    if isinstance(document, list):
        return document
    try:
        captions = defaultdict(list)
        for annotation in document["annotations"]:
            captions[as_text(annotation["image_id"])].append(annotation["caption"])
        return [{**image, "caption": captions[as_text(image["id"])]} for image in document["images"]]
    except (KeyError, TypeError) as error:
        gap = f", for want of the key {error}" if isinstance(error, KeyError) else ""
        raise ValueError(f"it is neither a list of rows nor COCO captions{gap}") from error
