"""What marks are good for: refining a search at once, and teaching the model."""

import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from mmretrieval.data.formats import is_picture
from mmretrieval.data.sample import Skips
from mmretrieval.data.storage import digest_of, read_bytes
from mmretrieval.encode.model import tokenizable
from mmretrieval.errors import UnreadableError, UserError
from mmretrieval.files import StrPath, absolute, output_folder
from mmretrieval.index.catalogue import Entry
from mmretrieval.index.notes import Notes, Query
from mmretrieval.index.snapshot import Snapshot
from mmretrieval.progress import progress

TRIPLETS_FILE = "triplets.jsonl"
"""Not CSV, where a query such as `=1+1` is either a spreadsheet's formula or no longer the same text."""

_PULL, _PUSH = 0.5, 0.25
_PARTNERS = 8


@dataclass(frozen=True)
class MarksReport:
    table: str
    triplets: int
    queries: int
    pictures: int
    one_sided: int
    """Queries that gave no triplet, for want of a good or a bad picture."""
    skipped: dict[str, str]


def text_key(text: str) -> str:
    """Texts that differ only in case and spacing share their marks."""
    return " ".join(unicodedata.normalize("NFC", tokenizable([text])[0]).lower().split())


def feedback(snapshot: Snapshot, marks: Mapping[bytes, bool]) -> np.ndarray:
    """Rocchio's step [dimension] for a query of weight one: towards the good pictures, and away from the bad."""
    rows = snapshot.store.catalogue.rows_of(marks)
    step = np.zeros(snapshot.store.dimension, np.float32)
    for verdict, weight in ((True, _PULL), (False, -_PUSH)):
        if chosen := [row for digest, row in rows.items() if marks[digest] == verdict]:
            step += weight * snapshot.store.vectors()[chosen].mean(axis=0, dtype=np.float32)
    return step


def export_marks(snapshot: Snapshot, notes: Notes, out: StrPath) -> MarksReport:
    """Writes the table of triplets, with copies of their pictures beside it."""
    marked = {query: notes.marks(query) for query in notes.marked_queries()}
    usable = {query: marks for query, marks in marked.items() if len(set(marks.values())) == 2}
    if not usable:
        raise UserError("No search has both a good and a bad result marked; mark some on the page that serve opens.")
    digests = {key for query, marks in usable.items() for key in (query, *marks) if isinstance(key, bytes)}
    skips = Skips()
    with output_folder(out) as folder:
        files = _copy_pictures(snapshot.store.catalogue.by_digests(digests), folder, skips)
        groups = [rows for query, marks in usable.items() if (rows := list(_triplets(query, marks, files)))]
        if not groups:
            raise UserError("The marked pictures cannot be read any more; connect their drive, or index them again.")
        lines = (json.dumps(row, ensure_ascii=True) + "\n" for rows in groups for row in rows)
        (folder / TRIPLETS_FILE).write_text("".join(lines), encoding="ascii")
    table, triplets = str(absolute(out) / TRIPLETS_FILE), sum(map(len, groups))
    return MarksReport(table, triplets, len(groups), len(files), len(marked) - len(groups), skips.reasons)


def _copy_pictures(entries: Sequence[Entry], folder: Path, skips: Skips) -> dict[bytes, str]:
    """By digest, the path from `folder` of each picture that one of its copies could still supply."""
    (folder / "pictures").mkdir()
    files: dict[bytes, str] = {}
    for entry in progress("Copying", entries, unit="pictures"):
        if entry.digest in files:
            continue
        path = entry.sample.path
        try:
            data = read_bytes(entry.sample)
            if digest_of(data) != entry.digest:
                raise UnreadableError(path, "it is not the file that the index made its vector from")
        except UnreadableError as error:
            skips.add_error(error)
        else:
            suffix = PurePath(path).suffix.lower() if is_picture(path) else ".jpg"
            files[entry.digest] = f"pictures/{entry.digest.hex()}{suffix}"
            (folder / files[entry.digest]).write_bytes(data)
    return files


def _triplets(query: Query, marks: Mapping[bytes, bool], files: Mapping[bytes, str]) -> Iterator[dict[str, str | None]]:
    """Every good picture with every bad one. Where both are many, each gets only some partners."""
    if isinstance(query, bytes) and query not in files:
        return
    anchor = (
        {"query": query, "query_image": None}
        if isinstance(query, str)
        else {"query": None, "query_image": files[query]}
    )
    good, bad = ([files[key] for key in sorted(marks) if key in files and marks[key] == side] for side in (True, False))
    more, fewer = sorted((good, bad), key=len, reverse=True)
    for place, one in enumerate(more):
        for turn in range(min(len(fewer), _PARTNERS)):
            other = fewer[(place + turn) % len(fewer)]
            yield anchor | ({"good": one, "bad": other} if more is good else {"good": other, "bad": one})
