"""Samples from a table that lists pictures by their paths."""

import logging
import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from mmretrieval.data.sample import LABEL_COLUMNS, Location, Sample, Skips, as_captions, as_text, pool
from mmretrieval.data.tables import PICTURE_COLUMNS, read_rows
from mmretrieval.data.text import tidy
from mmretrieval.errors import UserError

log = logging.getLogger(__name__)

CAPTION_COLUMNS = ("caption", "captions", "text", "txt", "title", "description", "sentence", "comment")
_COLUMNS = ("image", "caption", "label", *PICTURE_COLUMNS, *CAPTION_COLUMNS, *LABEL_COLUMNS)
_PROBES = 50


def read_listing(table: Path, skips: Skips) -> Iterator[Sample]:
    """One sample for each picture in the table. Rows about the same picture pool their captions."""
    rows = read_rows(table, _COLUMNS)
    if not rows:
        return
    headings = {heading for row in rows for heading in row}
    picture, caption, label = (
        next(filter(headings.__contains__, names), "") for names in (PICTURE_COLUMNS, CAPTION_COLUMNS, LABEL_COLUMNS)
    )
    names = [as_text(row.pop(picture, None)) for row in rows]
    if not any(names):
        fix = f"its column {picture} must hold files' paths" if picture else "call that column filepath or image"
        raise UserError(f"{table} has no column with the paths of pictures; {fix}.")
    paths = locate_pictures(table, names)

    samples: dict[str, Sample] = {}
    for number, (name, row) in enumerate(zip(names, rows, strict=True), 1):
        if name:
            path = paths[name]
            captions, category = as_captions(row.pop(caption, None)), tidy(as_text(row.pop(label, None)))
            pool(samples, Sample(path, Location(path), captions, category or None, row))
        else:
            skips.add(f"{table}/row {number}", "it names no picture")
    yield from samples.values()


def locate_pictures(table: Path, names: Iterable[str]) -> dict[str, str]:
    """The absolute path for each name in the table's cells that is not blank."""
    relative = {name: name.replace("\\", "/") for name in names if name}
    root = _picture_root(table, list(relative.values())) if relative else table.parent
    return {name: _locate(root, path) for name, path in relative.items()}


def _locate(root: Path, name: str) -> str:
    """A name's file. One that came from macOS may spell its accents apart from their letters, in table or on disk."""
    spellings = [name] if name.isascii() else [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
    paths = [os.path.normpath(os.path.join(root, spelling)) for spelling in spellings]  # noqa: PTH118 - once a row
    return paths[0] if len(paths) == 1 else next(filter(os.path.exists, paths), paths[0])


def _picture_root(table: Path, names: list[str]) -> Path:
    """The folder that the table's relative paths start from: of the likely ones, that which has most of them."""
    home, probes = table.parent, names[:: max(1, len(names) // _PROBES)]

    def hits(folder: Path) -> int:
        return sum(os.path.isfile(_locate(folder, name)) for name in probes)  # noqa: PTH113 - never raises

    if hits(home) == len(probes):
        return home
    coco = sorted(home.parent.glob("*/")) if home.name.lower() == "annotations" else []
    found = {folder: hits(folder) for folder in (home, *sorted(home.glob("*/")), home.parent, *coco, Path.cwd())}
    most = max(found.values())
    if not most:
        fix = "download them first, as with img2dataset" if "://" in names[0] else "give paths from the table's folder"
        raise UserError(f"Cannot find the pictures that {table} lists, such as {names[0]}; {fix}.")
    root, *rivals = (folder for folder, count in found.items() if count == most)
    if root != home:
        if rivals and not rivals[0].samefile(root):
            raise UserError(f"The pictures of {table} could be in {root} or {rivals[0]}; put the folder in its paths.")
        log.info("The pictures of %s are in %s.", table.name, root)
    return root
