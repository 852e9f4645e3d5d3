"""A SQLite connection that threads share, and that counts its changes."""

import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmretrieval.data.parallel import batched
from mmretrieval.errors import UserError, reason
from mmretrieval.files import sqlite_uri

_VALUES_AT_ONCE = 10_000
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
"""These are no sign of damage."""


class Database:
    """It keeps SQLite's rollback journal, because a write-ahead log fails on network shares and read-only disks."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._turn = threading.Lock()
        with self._explained():
            self._db = sqlite3.connect(sqlite_uri(file, "mode=rw"), uri=True, timeout=60, check_same_thread=False)
        self.close = weakref.finalize(self, self._db.close)
        self.query("PRAGMA cache_size = -65536")
        self.query("PRAGMA cache_spill = OFF")  # A spill would lock readers out for the rest of its transaction.

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._turn, self._explained():
            return self._db.execute(statement, values).fetchall()

    def query_each(self, statement: str, values: Iterable[object]) -> Iterator[Any]:
        """The rows of a statement whose `{}` stands for a list of any number of values."""
        for some in batched(values, _VALUES_AT_ONCE):
            yield from self.query(statement.format(",".join("?" * len(some))), *some)

    def setting(self, name: str) -> Any:
        return next((value for (value,) in self.query("SELECT value FROM settings WHERE name = ?", name)), None)

    def set_setting(self, name: str, value: object) -> None:
        with self.transaction() as db:
            db.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, value))

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All or nothing. If it changes anything, the setting `revision` goes up."""
        with self._turn, self._db:
            before = self._db.total_changes
            yield self._db
            if self._db.total_changes > before:
                self._db.execute("UPDATE settings SET value = value + 1 WHERE name = 'revision'")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING:
                raise
            raise UserError(
                f"Cannot read {self.file} ({reason(error)}); restore the index, or build a new one."
            ) from error
