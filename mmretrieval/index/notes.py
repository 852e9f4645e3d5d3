"""What a person has said about the pictures: marks and tags.

They go by a picture's digest, so they outlive a move, a rebuild and a change of model. They have a file of their own,
so that writing them never waits for indexing. It is made by the first write, so that a read-only index works.
"""

import json
import sqlite3
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mmretrieval.data.parallel import batched
from mmretrieval.errors import UserError, reason
from mmretrieval.files import sqlite_uri

NOTES_FILE = "notes.sqlite"
FORMAT_VERSION = 1

Query = str | bytes
"""A text, or a picture's digest."""

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS marks (query, digest BLOB, good INTEGER NOT NULL, PRIMARY KEY (query, digest)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS tags (name TEXT PRIMARY KEY, revision BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS tagged (digest BLOB, tag TEXT, PRIMARY KEY (digest, tag)) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_VALUES_AT_ONCE = 10_000


class Notes:
    """Any number of threads and processes may read and write. Each call is one transaction."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / NOTES_FILE
        self._reader: tuple[int, sqlite3.Connection] | None = None
        self._turn = threading.Lock()

    def marks(self, query: Query) -> dict[bytes, bool]:
        rows = self._read("SELECT digest, good FROM marks WHERE query = ?", query)
        return {digest: bool(good) for digest, good in rows}

    def marked_queries(self) -> list[Query]:
        return [query for (query,) in self._read("SELECT DISTINCT query FROM marks")]

    def set_mark(self, query: Query, digest: bytes, good: bool | None) -> None:
        with self._writing() as db:
            db.execute("DELETE FROM marks WHERE query = ? AND digest = ?", (query, digest))
            if good is not None:
                db.execute("INSERT INTO marks VALUES (?, ?, ?)", (query, digest, bool(good)))

    def tag_revisions(self) -> dict[str, bytes]:
        """For each tag, a value that changes whenever its pictures do."""
        return dict(self._read("SELECT name, revision FROM tags"))

    def tagged(self, tag: str) -> frozenset[bytes]:
        return frozenset(digest for (digest,) in self._read("SELECT digest FROM tagged WHERE tag = ?", tag))

    def all_tagged(self) -> list[tuple[bytes, str]]:
        return self._read("SELECT digest, tag FROM tagged")

    def tags_of(self, digests: Iterable[bytes]) -> dict[bytes, list[str]]:
        """The tags, in order, of those pictures that have any."""
        found: dict[bytes, list[str]] = {}
        for some in batched(digests, _VALUES_AT_ONCE):
            statement = f"SELECT digest, tag FROM tagged WHERE digest IN ({','.join('?' * len(some))}) ORDER BY 1, 2"
            for digest, tag in self._read(statement, *some):
                found.setdefault(digest, []).append(tag)
        return found

    def set_tags(self, tags: Collection[str], pictures: Mapping[bytes, Iterable[str]]) -> None:
        """Of these `tags`, each of the pictures now has just those given with it. All else stays."""
        names = json.dumps(list(tags))
        with self._writing() as db:
            old = db.execute("SELECT * FROM tagged WHERE tag IN (SELECT value FROM json_each(?))", (names,))
            db.executemany(
                "DELETE FROM tagged WHERE digest = ? AND tag = ?", [row for row in old if row[0] in pictures]
            )
            new = ((digest, tag) for digest in sorted(pictures) for tag in pictures[digest])
            db.executemany("INSERT INTO tagged VALUES (?, ?)", new)
            db.execute("INSERT OR REPLACE INTO tags SELECT value, randomblob(8) FROM json_each(?)", (names,))

    def remove_tag(self, tag: str) -> None:
        with self._writing() as db:
            db.execute("DELETE FROM tagged WHERE tag = ?", (tag,))
            db.execute("DELETE FROM tags WHERE name = ?", (tag,))

    def close(self) -> None:
        with self._turn:
            if self._reader:
                self._reader[1].close()
            self._reader = None

    def _read(self, statement: str, *values: object) -> list[Any]:
        try:
            inode = self._file.stat().st_ino
        except FileNotFoundError:
            return []
        with self._explained("read", "restore it, or move it away to go on without marks and tags"), self._turn:
            # Connecting would take a third of a search's time, so that waits until the file has been replaced.
            if not self._reader or self._reader[0] != inode:
                self._reader = inode, self._connect("rw")  # Read-only, it could not undo what a killed writer left.
            db = self._reader[1]
            return db.execute(statement, values).fetchall() if self._version(db) else []

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        fix = "marks and tags need an index that can be written to"
        with self._explained("write", fix), closing(self._connect("rwc")) as db:
            if not self._version(db):
                db.executescript(_SCHEMA)
            with db:
                db.execute("BEGIN IMMEDIATE")
                yield db

    def _connect(self, mode: str) -> sqlite3.Connection:
        return sqlite3.connect(sqlite_uri(self._file, f"mode={mode}"), uri=True, timeout=60, check_same_thread=False)

    @contextmanager
    def _explained(self, verb: str, fix: str) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise UserError(f"Cannot {verb} {self._file} ({reason(error)}); {fix}.") from error

    def _version(self, db: sqlite3.Connection) -> int:
        """0 while the file is still empty."""
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise UserError(f"{self._file} has format {version}, which is newer than this mmretrieval; upgrade it.")
        return version
