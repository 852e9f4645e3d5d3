"""Pointing an index at the new place of its pictures, without reading them all again."""

import os
from contextlib import closing
from dataclasses import replace

from mmretrieval.errors import UserError
from mmretrieval.files import StrPath, absolute
from mmretrieval.index import layout
from mmretrieval.index.catalogue import READY_MADE, Catalogue, Entry
from mmretrieval.index.filters import below
from mmretrieval.index.ingest import is_intact
from mmretrieval.index.store import Store
from mmretrieval.index.writer import locked

_CHECKED = 32
_PATHS = {"pictures": ("path", "source", "file"), "skipped": ("path", "source")}


def relocate_index(index: StrPath, old: StrPath, new: StrPath) -> int:
    """Changes every path that lay in the folder `old` to lie in `new`, and returns the number of such pictures."""
    folder, was, now = absolute(index), str(absolute(old)), str(absolute(new))
    layout.require_index(folder)
    with locked(folder), closing(Store(folder)) as store:
        ids = store.catalogue.numbers("id", below(was)).tolist()
        if not ids:
            sources = ", ".join(store.catalogue.sources()[:3]) or "nowhere"
            raise UserError(f"The index has no picture in {was}; name the folder as it was indexed, from {sources}.")
        spread = filter(None, map(store.catalogue.by_id, ids[:: -(-len(ids) // _CHECKED)]))
        _require_there([_moved(entry, was, now) for entry in spread if entry.stamp != READY_MADE], was, now)
        _rename(store.catalogue, was, now)
        return len(ids)


def _moved(entry: Entry, was: str, now: str) -> Entry:
    location = entry.sample.location
    file = now + location.file[len(was.rstrip(os.sep)) :]
    return entry._replace(sample=replace(entry.sample, location=location._replace(file=file)))


def _require_there(entries: list[Entry], was: str, now: str) -> None:
    absent = [entry.sample.location.file for entry in entries if not is_intact(entry)]
    if 2 * len(absent) > len(entries):
        raise UserError(
            f"The pictures from {was} are not in {now}: {absent[0]} is missing or differs; "
            "name the folder that has taken the old one's place."
        )


def _rename(catalogue: Catalogue, was: str, now: str) -> None:
    inside, old, new = os.fsencode(was.rstrip(os.sep) + os.sep), os.fsencode(was), os.fsencode(now.rstrip(os.sep))

    def moved(path: bytes | None) -> bytes | None:
        return new + path[len(inside) - 1 :] if path and (path == old or path.startswith(inside)) else path

    with catalogue.transaction() as db:
        db.create_function("moved", 1, moved, deterministic=True)
        for table, columns in _PATHS.items():
            # By way of a copy, because one picture's new path may be another's old one.
            changed = " OR ".join(f"moved({column}) != {column}" for column in columns)
            db.execute(f"CREATE TEMP TABLE moving AS SELECT * FROM {table} WHERE {changed}")
            db.execute(f"DELETE FROM {table} WHERE {changed}")
            db.execute(f"UPDATE moving SET {', '.join(f'{column} = moved({column})' for column in columns)}")
            db.execute(f"INSERT OR REPLACE INTO {table} SELECT * FROM moving")
            db.execute("DROP TABLE moving")
