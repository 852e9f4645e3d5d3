"""The SQLite file that says which pictures an index holds, and which vector belongs to each."""

import json
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmretrieval.data.sample import Location, Sample
from mmretrieval.index.database import Database
from mmretrieval.index.filters import Condition, below

READY_MADE = "vector"
"""The stamp of a picture whose vector was imported, and whose file need not exist."""

# Paths are BLOBs, because file names need not be valid text.
_SCHEMA = """
BEGIN;
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
CREATE TABLE vectors (row INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE);
CREATE TABLE pictures (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB NOT NULL UNIQUE, source BLOB NOT NULL,
    row INTEGER NOT NULL REFERENCES vectors, stamp TEXT NOT NULL,
    file BLOB, offset INTEGER, size INTEGER, taken TEXT, details TEXT NOT NULL
);
CREATE INDEX pictures_by_row ON pictures (row);
CREATE INDEX pictures_by_source ON pictures (source);
CREATE TABLE skipped (path BLOB PRIMARY KEY, source BLOB NOT NULL, reason TEXT NOT NULL, held INTEGER NOT NULL);
"""
_ENTRY = (
    "SELECT id, row, digest, taken, stamp, path, file, offset, size, details FROM pictures JOIN vectors USING (row)"
)
_PLACE = f"SELECT source, path, coalesce(file, path) FROM pictures WHERE stamp != '{READY_MADE}'"
_IDS_AT_ONCE = 50_000
_ANY = Condition()
_as_json = json.JSONEncoder(default=str).encode


class Entry(NamedTuple):
    id: int
    """It lasts until the file changes, and is never used again."""
    row: int
    """Its vector's position. Copies of one file share it."""
    sample: Sample
    digest: bytes
    """The same for copies, and after a move, a compaction or a model change."""
    taken: str | None
    """The camera's local time, as `2019-06-30T14:05:00`."""
    stamp: str
    """Its file's size and times when it was indexed."""


class Addition(NamedTuple):
    sample: Sample
    source: str
    stamp: str
    digest: bytes
    taken: str | None


class Place(NamedTuple):
    source: str
    path: str
    file: str


def details(sample: Sample) -> str:
    if not (sample.captions or sample.label or sample.metadata):
        return "{}"
    fields = {"captions": sample.captions, "label": sample.label, "metadata": sample.metadata}
    text = _as_json({name: value for name, value in fields.items() if value})
    if "NaN" in text or "Infinity" in text:  # Neither is JSON, and SQLite refuses both.
        return _as_json(json.loads(text, parse_constant=lambda _: None))
    return text


class Catalogue(Database):
    """Any thread may read. Each method that writes is one transaction."""

    @staticmethod
    def create(file: Path, settings: dict[str, Any]) -> None:
        with closing(sqlite3.connect(file)) as db, db:
            db.executescript(_SCHEMA)
            db.executemany("INSERT INTO settings VALUES (?, ?)", {**settings, "revision": 0}.items())

    def picture_count(self) -> int:
        return self.query("SELECT count(*) FROM pictures")[0][0]

    def vector_count(self) -> int:
        return self.query("SELECT coalesce(max(row) + 1, 0) FROM vectors")[0][0]

    def unused_count(self) -> int:
        """How many vectors belong to no picture any more."""
        return self.vector_count() - self.query("SELECT count(DISTINCT row) FROM pictures")[0][0]

    def last_id(self) -> int:
        return self.query("SELECT coalesce(max(id), 0) FROM pictures")[0][0]

    def sources(self) -> list[str]:
        return [os.fsdecode(source) for (source,) in self.query("SELECT DISTINCT source FROM pictures")]

    def skipped(self) -> dict[str, str]:
        return {os.fsdecode(path): why for path, why in self.query("SELECT path, reason FROM skipped ORDER BY path")}

    def held_sources(self) -> set[str]:
        """Those whose missing pictures stay until a run prunes them."""
        return {os.fsdecode(path) for (path,) in self.query("SELECT path FROM skipped WHERE held")}

    def by_id(self, picture_id: int) -> Entry | None:
        return next(iter(self.entries("id = ?", picture_id)), None) if 0 <= picture_id < 1 << 63 else None

    def by_path(self, path: str) -> Entry | None:
        return next(iter(self.entries("path = ?", os.fsencode(path))), None)

    def by_rows(self, rows: Sequence[int], condition: Condition = _ANY) -> list[Entry]:
        """The pictures that have these vectors and meet the condition, oldest entry first."""
        ids = "SELECT id FROM pictures WHERE row IN (SELECT value FROM json_each(?))"
        return self.entries(f"id IN ({ids}) AND {condition.sql} ORDER BY id", json.dumps(rows), *condition.values)

    def by_digests(self, digests: Iterable[bytes]) -> list[Entry]:
        return self.by_rows(list(self.rows_of(digests).values()))

    def rows_of(self, digests: Iterable[bytes]) -> dict[bytes, int]:
        """The row of each digest that has a vector."""
        return dict(self.query_each("SELECT digest, row FROM vectors WHERE digest IN ({})", digests))

    def copied_rows(self) -> list[int]:
        """The rows that several pictures share."""
        return [row for (row,) in self.query("SELECT row FROM pictures GROUP BY row HAVING count(*) > 1")]

    def numbers(self, column: str, condition: Condition = _ANY) -> np.ndarray:
        """The `id` or `row` of each picture that meets the condition, fetched without a Python object for each."""
        texts = (text for (text,) in self._scan(f"group_concat({column})", condition) if text)
        return np.concatenate([np.empty(0, np.int64), *(np.fromstring(text, np.int64, sep=",") for text in texts)])

    def row_mask(self, condition: Condition, count: int) -> np.ndarray:
        """bool [count]: whether a picture that meets the condition has each of the first vectors."""
        rows, mask = self.numbers("row", condition), np.zeros(count, bool)
        mask[rows[rows < count]] = True
        return mask

    def folder_counts(self) -> Counter[str]:
        separator = os.fsencode(os.sep)
        counts = Counter(path.rpartition(separator)[0] for (path,) in self._scan("path"))
        return Counter({os.fsdecode(folder): count for folder, count in counts.items()})

    def states(self, source: str) -> dict[str, tuple[str, str]]:
        """The stamp and the details of each picture that came from this source."""
        rows = self.query("SELECT path, stamp, details FROM pictures WHERE source = ?", os.fsencode(source))
        return {os.fsdecode(path): (stamp, text) for path, stamp, text in rows}

    def places_below(self, folder: str) -> Iterator[Place]:
        """Of the pictures in this folder, at any depth. Imported ones have no place."""
        inside = below(folder)
        return map(_place, self.query(f"{_PLACE} AND {inside.sql}", *inside.values))

    def earlier_places(self, sources: Iterable[str]) -> Iterator[Place]:
        """Where the index had met these sources' pictures before it met them there."""
        latest = "SELECT row, max(id) AS latest FROM pictures WHERE source IN ({}) GROUP BY row"
        ids = f"SELECT id FROM ({latest}) CROSS JOIN pictures USING (row) WHERE id < latest"
        return map(_place, self.query_each(f"{_PLACE} AND id IN ({ids})", map(os.fsencode, sources)))

    def count_vectors_of(self, source: str, rows: int) -> int:
        """How many of the first `rows` vectors belong to pictures that came from this source, or lie below it."""
        inside = below(source)
        statement = f"SELECT count(DISTINCT +row) FROM pictures WHERE +row < ? AND (source = ? OR {inside.sql})"
        return self.query(statement, rows, os.fsencode(source), *inside.values)[0][0]  # + keeps it off `row`'s index.

    def count_lost(self, paths: Iterable[str]) -> int:
        """How many vectors no picture would have any more without these. A file that only moved is not lost."""
        gone = dict(self.query_each("SELECT id, row FROM pictures WHERE path IN ({})", map(os.fsencode, paths)))
        rows = set(gone.values())
        users = self.query_each("SELECT id, row FROM pictures WHERE row IN ({})", rows)
        return len(rows - {row for picture_id, row in users if picture_id not in gone})

    def entries(self, condition: str, *values: object) -> list[Entry]:
        return [_entry(*columns) for columns in self.query(f"{_ENTRY} WHERE {condition}", *values)]

    def add(self, first_row: int, digests: Sequence[bytes], additions: Sequence[Addition]) -> None:
        """Records new vectors, stored from `first_row` on, and pictures whose vectors are now known."""
        rows = {digest: row for row, digest in enumerate(digests, first_row)}
        rows |= self.rows_of(addition.digest for addition in additions if addition.digest not in rows)
        with self.transaction() as db:
            db.executemany("INSERT INTO vectors VALUES (?, ?)", enumerate(digests, first_row))
            db.executemany(
                "INSERT OR REPLACE INTO pictures (path, source, row, stamp, file, offset, size, taken, details) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (_columns(addition, rows[addition.digest]) for addition in additions),
            )

    def remove(self, paths: Iterable[str]) -> int:
        with self.transaction() as db:
            values = ((os.fsencode(path),) for path in paths)
            return db.executemany("DELETE FROM pictures WHERE path = ?", values).rowcount

    def set_skipped(self, sources: Iterable[str], skipped: Iterable[tuple[str, str, str, bool]]) -> None:
        """Replaces what these sources had skipped with rows of (path, source, reason, held)."""
        rows = {
            (os.fsencode(path), os.fsencode(source), why.encode(errors="replace").decode(), held)
            for path, source, why, held in skipped
        }
        before = set(self.query_each("SELECT * FROM skipped WHERE source IN ({})", map(os.fsencode, sources)))
        with self.transaction() as db:
            db.executemany("DELETE FROM skipped WHERE path = ?", (row[:1] for row in before - rows))
            db.executemany("INSERT OR REPLACE INTO skipped VALUES (?, ?, ?, ?)", rows - before)

    def _scan(self, columns: str, condition: Condition = _ANY) -> Iterator[Any]:
        """Goes through the pictures in steps, between which other threads and the writer get their turn."""
        statement = f"SELECT {columns} FROM pictures NOT INDEXED WHERE id >= ? AND id < ? AND {condition.sql}"
        for start in range(0, self.last_id() + 1, _IDS_AT_ONCE):
            yield from self.query(statement, start, start + _IDS_AT_ONCE, *condition.values)


def _columns(addition: Addition, row: int) -> tuple[object, ...]:
    sample, source, stamp, _, taken = addition
    file, offset, size = sample.location
    other_file = None if file == sample.path else os.fsencode(file)
    return os.fsencode(sample.path), os.fsencode(source), row, stamp, other_file, offset, size, taken, details(sample)


def _place(columns: tuple[bytes, ...]) -> Place:
    return Place(*map(os.fsdecode, columns))


def _entry(picture_id: int, row: int, digest: bytes, taken: str | None, stamp: str, *columns: Any) -> Entry:
    path, file, offset, size, text = columns
    fields = json.loads(text)
    location, captions = Location(os.fsdecode(file or path), offset, size), tuple(fields.pop("captions", ()))
    return Entry(picture_id, row, Sample(os.fsdecode(path), location, captions, **fields), digest, taken, stamp)
