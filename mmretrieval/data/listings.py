"""Samples from a table that lists pictures by their paths."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmretrieval.data.sample import Location, Sample, Skips
from mmretrieval.data.tables import PICTURE_COLUMNS, column_name, read_rows
from mmretrieval.errors import UserError

CAPTION_COLUMNS = ("caption", "captions", "text", "txt", "title", "description", "sentence", "comment")
LABEL_COLUMNS = ("label", "class", "cls", "class_name", "category")
_PROBES = 50


def read_listing(table: Path, skips: Skips) -> Iterator[Sample]:
    """One sample for each picture in the table. Rows about the same picture pool their captions."""
    rows = read_rows(table)
    if not rows:
        return
    headings = {column_name(heading): heading for row in rows for heading in row}
    picture, caption, label = (
        next((headings[name] for name in names if name in headings), "\0")
        for names in (PICTURE_COLUMNS, CAPTION_COLUMNS, LABEL_COLUMNS)
    )
    cells = [row.pop(picture, None) for row in rows]
    if not any(isinstance(cell, str) for cell in cells):
        raise UserError(f"{table} has no column of picture paths; call that column filepath, image or file_name.")
    names = [_text(cell).replace("\\", "/") for cell in cells]
    root = _picture_root(table, [name for name in names if name])

    samples: dict[str, Sample] = {}
    for number, (name, row) in enumerate(zip(names, rows, strict=True), 1):
        if not name:
            skips.add(f"row {number} of {table}", "it names no picture")
            continue
        path = os.path.normpath(root / name)
        captions, category = _captions(row.pop(caption, None)), _text(row.pop(label, None)) or None
        if earlier := samples.get(path):
            samples[path] = replace(earlier, captions=earlier.captions + captions, label=earlier.label or category)
        else:
            metadata = {heading.strip(): value for heading, value in row.items() if heading.strip()}
            samples[path] = Sample(path, Location(path), captions, category, metadata)
    yield from samples.values()


def _text(cell: Any) -> str:
    if isinstance(cell, float):  # pandas stores whole numbers as floats once one is missing, and that one as NaN.
        cell = None if math.isnan(cell) else int(cell) if cell.is_integer() else cell
    return "" if cell is None else str(cell).strip()


def _captions(cell: Any) -> tuple[str, ...]:
    cells = cell if isinstance(cell, list) else [cell]
    return tuple(filter(None, (" ".join(_text(caption).split()) for caption in cells)))


def _picture_root(table: Path, names: list[str]) -> Path:
    """The folder that the table's relative paths start from."""
    probes = names[:: max(1, len(names) // _PROBES)]

    def holding(folders: Iterable[Path]) -> list[Path]:
        return [folder for folder in folders if any(os.path.isfile(folder / name) for name in probes)]  # noqa: PTH113

    home = table.parent
    for places in ([home], home.glob("*/"), [home.parent], home.parent.glob("*/"), [Path.cwd()]):
        match holding(places):
            case [root]:
                return root
            case [first, second, *_]:
                raise UserError(
                    f"The pictures of {table} could be in {first} or {second}; put the folder in its paths."
                )
    example = f" such as {names[0]}" if names else ""
    raise UserError(f"Cannot find the pictures that {table} lists{example}; give paths from the table's own folder.")
