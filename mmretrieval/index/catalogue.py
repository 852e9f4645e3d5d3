"""The SQLite file that says which pictures an index holds, and which vector belongs to each."""

import json
import os
import sqlite3
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmretrieval.data.parallel import batched
from mmretrieval.data.sample import Location, Sample
from mmretrieval.errors import UserError, reason
from mmretrieval.index.filters import Condition

FORMAT_VERSION = 1
READY_MADE = "vector "
"""How the stamp of a picture starts whose vector was imported, and whose file need not exist."""

# Paths are BLOBs, because file names need not be valid text.
_SCHEMA = f"""
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE settings (name TEXT PRIMARY KEY, value);
CREATE TABLE vectors (row INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE);
CREATE TABLE pictures (
    id INTEGER PRIMARY KEY AUTOINCREMENT, path BLOB NOT NULL UNIQUE, source BLOB NOT NULL,
    row INTEGER NOT NULL REFERENCES vectors, stamp TEXT NOT NULL,
    file BLOB NOT NULL, offset INTEGER, size INTEGER, taken TEXT, details TEXT NOT NULL
);
CREATE INDEX pictures_by_row ON pictures (row);
CREATE INDEX pictures_by_source ON pictures (source);
CREATE TABLE skipped (path BLOB PRIMARY KEY, source BLOB NOT NULL, reason TEXT NOT NULL);
"""
_ENTRY = "SELECT id, row, digest, taken, path, file, offset, size, details FROM pictures JOIN vectors USING (row)"
_VALUES_AT_ONCE = 10_000
_ANY = Condition()


class Entry(NamedTuple):
    id: int
    row: int
    """Its vector's position. Copies of one file share it."""
    sample: Sample
    digest: bytes
    """The same for copies, and after a move, a compaction or a model change."""
    taken: str | None
    """The camera's local time, as `2019-06-30T14:05:00`."""


class Addition(NamedTuple):
    sample: Sample
    source: str
    stamp: str
    digest: bytes
    taken: str | None = None


def details(sample: Sample) -> str:
    fields = {"captions": sample.captions, "label": sample.label, "metadata": sample.metadata}
    present = {name: value for name, value in fields.items() if value}
    text = json.dumps(present, default=str) if present else "{}"
    if "NaN" in text or "Infinity" in text:  # Neither is JSON, and SQLite refuses both.
        return json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text


class Catalogue:
    """Any thread may read. Each method that writes is one transaction."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._turn = threading.Lock()
        self._db = sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True, timeout=60, check_same_thread=False)
        [(version,)] = self._query("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise UserError(
                f"The index {file.parent} has format {version}, which is newer than this mmretrieval; upgrade it."
            )
        self.settings: dict[str, Any] = dict(self._query("SELECT name, value FROM settings"))

    @staticmethod
    def create(file: Path, settings: dict[str, Any]) -> None:
        with closing(sqlite3.connect(file)) as db, db:
            db.executescript(_SCHEMA)
            db.executemany("INSERT INTO settings VALUES (?, ?)", {**settings, "revision": 0}.items())

    def close(self) -> None:
        self._db.close()

    def picture_count(self) -> int:
        return self._query("SELECT count(*) FROM pictures")[0][0]

    def vector_count(self) -> int:
        return self._query("SELECT coalesce(max(row) + 1, 0) FROM vectors")[0][0]

    def has_vector(self, digest: bytes) -> bool:
        return bool(self._query("SELECT 1 FROM vectors WHERE digest = ?", digest))

    def sources(self) -> list[str]:
        return [os.fsdecode(source) for (source,) in self._query("SELECT DISTINCT source FROM pictures")]

    def skipped(self) -> dict[str, str]:
        return {os.fsdecode(path): why for path, why in self._query("SELECT path, reason FROM skipped ORDER BY path")}

    def by_id(self, picture_id: int) -> Entry | None:
        return next(iter(self._entries("id = ?", picture_id)), None) if 0 <= picture_id < 1 << 63 else None

    def by_path(self, path: str) -> Entry | None:
        return next(iter(self._entries("path = ?", os.fsencode(path))), None)

    def by_rows(self, rows: Sequence[int], condition: Condition = _ANY) -> list[Entry]:
        """The pictures that have these vectors, oldest entry first."""
        ids = "SELECT id FROM pictures WHERE row IN (SELECT value FROM json_each(?))"
        return self._entries(f"id IN ({ids}) AND {condition.sql} ORDER BY id", json.dumps(rows), *condition.values)

    def by_digests(self, digests: Iterable[bytes]) -> list[Entry]:
        return self.by_rows(list(self.rows_of(digests).values()))

    def rows_of(self, digests: Iterable[bytes]) -> dict[bytes, int]:
        """The row of each digest that has a vector."""
        rows: dict[bytes, int] = {}
        for some in batched(digests, _VALUES_AT_ONCE):
            marks = ",".join("?" * len(some))
            rows.update(self._query(f"SELECT digest, row FROM vectors WHERE digest IN ({marks})", *some))
        return rows

    def row_mask(self, condition: Condition, count: int) -> np.ndarray:
        """bool [count]: whether a picture that meets the condition has each of the first vectors."""
        statement = f"SELECT group_concat(row) FROM pictures WHERE {condition.sql}"
        rows = np.fromstring(self._query(statement, *condition.values)[0][0] or "", np.int64, sep=",")
        mask = np.zeros(count, bool)
        mask[rows[rows < count]] = True
        return mask

    def copied_rows(self) -> list[int]:
        """The rows that several pictures share."""
        return [row for (row,) in self._query("SELECT row FROM pictures GROUP BY row HAVING count(*) > 1")]

    def folder_counts(self) -> Counter[str]:
        return Counter(os.fsdecode(path).rpartition(os.sep)[0] for (path,) in self._query("SELECT path FROM pictures"))

    def revision(self) -> int:
        return self._query("SELECT value FROM settings WHERE name = 'revision'")[0][0]

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._turn, self._db:
            before = self._db.total_changes
            yield
            if self._db.total_changes > before:
                self._db.execute("UPDATE settings SET value = value + 1 WHERE name = 'revision'")

    def first(self, count: int) -> list[Entry]:
        return self._entries("1 ORDER BY id LIMIT ?", count)

    def states(self, source: str) -> dict[str, tuple[str, str]]:
        """The stamp and the details of each picture that came from this source."""
        rows = self._query("SELECT path, stamp, details FROM pictures WHERE source = ?", os.fsencode(source))
        return {os.fsdecode(path): (stamp, text) for path, stamp, text in rows}

    def related_to(self, source: str) -> list[Entry]:
        """Other sources' files that lie below this one, or that are copies of its pictures."""
        name, below = os.fsencode(source), os.fsencode(source + os.sep)
        ids = (
            "SELECT id FROM pictures WHERE path BETWEEN ?2 AND ?3 "
            "UNION SELECT id FROM pictures WHERE row IN (SELECT row FROM pictures WHERE source = ?1)"
        )
        return self._entries(
            f"source != ?1 AND stamp NOT LIKE '{READY_MADE}%' AND id IN ({ids})", name, below, below + b"\xff" * 2
        )

    def count_lost(self, paths: Iterable[str]) -> int:
        """How many vectors no picture would have any more without these. A file that only moved is not lost."""
        gone = {entry.id: entry.row for entry in map(self.by_path, paths) if entry}
        rows = set(gone.values())
        return len(rows - {entry.row for entry in self.by_rows(list(rows)) if entry.id not in gone})

    def add(self, first_row: int, digests: Sequence[bytes], additions: Sequence[Addition]) -> None:
        """Records new vectors, stored from `first_row` on, and pictures whose vectors are now known."""
        pictures = []
        for sample, source, stamp, digest, taken in additions:
            file, offset, size = sample.location
            pictures.append(
                (*map(os.fsencode, (sample.path, source, file)), offset, size, stamp, taken, details(sample), digest)
            )
        with self._transaction():
            self._db.executemany("INSERT INTO vectors VALUES (?, ?)", enumerate(digests, first_row))
            self._db.executemany(
                "INSERT OR REPLACE INTO pictures (path, source, file, offset, size, stamp, taken, details, row) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?, (SELECT row FROM vectors WHERE digest = ?))",
                pictures,
            )

    def remove(self, paths: Iterable[str]) -> None:
        with self._transaction():
            self._db.executemany("DELETE FROM pictures WHERE path = ?", ((os.fsencode(path),) for path in paths))

    def set_skipped(self, sources: Iterable[str], skipped: Iterable[tuple[str, str, str]]) -> None:
        """Replaces what these sources had skipped with rows of (path, source, reason)."""
        rows = (
            (os.fsencode(path), os.fsencode(source), why.encode(errors="replace").decode())
            for path, source, why in skipped
        )
        with self._transaction():
            self._db.executemany("DELETE FROM skipped WHERE source = ?", ((os.fsencode(name),) for name in sources))
            self._db.executemany("INSERT OR REPLACE INTO skipped VALUES (?, ?, ?)", rows)

    def _entries(self, condition: str, *values: object) -> list[Entry]:
        entries = []
        for picture_id, row, digest, taken, path, file, offset, size, text in self._query(
            f"{_ENTRY} WHERE {condition}", *values
        ):
            fields = json.loads(text)
            location = Location(os.fsdecode(file), offset, size)
            captions = tuple(fields.pop("captions", ()))
            entries.append(
                Entry(picture_id, row, Sample(os.fsdecode(path), location, captions, **fields), digest, taken)
            )
        return entries

    def _query(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._turn:
                return self._db.execute(statement, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise UserError(
                f"Cannot read {self._file} ({reason(error)}); restore the index, or build a new one."
            ) from error
