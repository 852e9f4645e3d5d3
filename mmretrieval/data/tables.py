"""Turning CSV, TSV, JSON Lines, Parquet and COCO files into rows."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from mmretrieval.data.text import lines, read_text
from mmretrieval.errors import UserError, reason

Row = dict[str, Any]

PICTURE_COLUMNS = (
    *("filepath", "file_path", "image_path", "path", "file_name", "filename"),
    *("image", "image_name", "img", "picture", "photo", "file"),
)
_HEADER_SEARCH_ROWS = 50


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """`File Name` and `file-name` both mean `file_name`."""
    return re.sub(r"[\s-]+", "_", heading.strip().lower())


def read_rows(table: Path) -> list[Row]:
    """The table's rows, by the headings that it uses."""
    try:
        match table.suffix.lower():
            case ".parquet":
                import pyarrow.parquet

                rows = pyarrow.parquet.ParquetFile(table).read().to_pylist()
            case ".json":
                rows = _json_rows(json.loads(read_text(table)))
            case ".jsonl" | ".ndjson":
                rows = [_json_line(line) for line in lines(read_text(table))]
            case _:
                rows = _delimited_rows(read_text(table))
        if not all(isinstance(row, dict) for row in rows):
            raise ValueError("each row must be an object with named fields")
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise UserError(f"Cannot read the table {table}: {reason(error)}.") from error
    return rows


def _delimited_rows(text: str) -> list[Row]:
    """The header is the first line that names a picture column. It shows the separator, and ends any title."""
    for start, line in enumerate(islice(io.StringIO(text, newline=""), _HEADER_SEARCH_ROWS)):
        headers = {separator: next(csv.reader([line], delimiter=separator), []) for separator in ",;\t|"}
        for separator, header in sorted(headers.items(), key=lambda item: -len(item[1])):
            if any(column_name(heading) in PICTURE_COLUMNS for heading in header):
                return _rows_below(text, start + 1, header, separator)
    raise ValueError("no header names the column of pictures; call that column filepath, image or file_name")


def _rows_below(text: str, skip: int, header: list[str], separator: str) -> list[Row]:
    while not header[-1].strip():
        header = header[:-1]

    def parse(quoting: Any) -> dict[int, list[str]]:
        body = islice(io.StringIO(text, newline=""), skip, None)
        reader = csv.reader(body, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
        numbered = ((skip + reader.line_num, cells) for cells in reader)
        return {number: cells for number, cells in numbered if any(map(str.strip, cells)) and cells != header}

    # Many TSV writers never quote, so a quote there may be just a character. Then each line is a whole row.
    plain = parse(csv.QUOTE_NONE) if separator == "\t" else {}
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
    return [dict(zip(header, cells, strict=False)) for cells in rows.values()]


def _json_line(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"the line {line[:40]!r} is not JSON ({error.msg})") from error


def _json_rows(document: Any) -> list[Row]:
    if isinstance(document, list):
        return document
    try:
        captions = defaultdict(list)
        for annotation in document["annotations"]:
            captions[annotation["image_id"]].append(annotation["caption"])
        return [{**image, "caption": captions[image["id"]]} for image in document["images"]]
    except (KeyError, TypeError) as error:
        raise ValueError("it is neither a list of rows nor COCO captions (images, and annotations)") from error
