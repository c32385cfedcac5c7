"""run.db: the facts of a run, its history and its scores. Reading it needs no torch."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trisafed.common.errors import TrisaFedError

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE journal (sequence INTEGER PRIMARY KEY, fact TEXT NOT NULL);
CREATE TABLE rounds (round INTEGER PRIMARY KEY, record TEXT NOT NULL);
CREATE TABLE scores (source TEXT, round INTEGER, record TEXT NOT NULL, PRIMARY KEY (source, round));
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Database:
    def __init__(self, folder: Path, create: bool = False) -> None:
        path = folder / "run.db"
        # After a failed sync, a write that was rolled back may yet be found whole on the disk.
        self.is_in_doubt = False
        missing = TrisaFedError(f"{folder} holds no run; give the server's --state folder")
        if not create and not path.exists():
            raise missing
        try:
            self._sql = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            (found,) = self._sql.execute("PRAGMA user_version").fetchone()
            if not found and create:
                self._sql.execute("PRAGMA journal_mode = WAL")
                self._sql.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise TrisaFedError(f"cannot open {path}: {error}") from error
        if not found and not create:
            raise missing
        if found > FORMAT:
            raise TrisaFedError(f"{folder} has format {found}; upgrade trisafed to open it")

    def close(self) -> None:
        self._sql.close()

    @contextmanager
    def transaction(self, durable: bool = True) -> Iterator[None]:
        """All or nothing, and one view of the file. If durable, it survives a power cut too."""
        self._sql.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        try:
            with self._sql:
                self._sql.execute("BEGIN")
                yield
        except sqlite3.OperationalError as error:
            self.is_in_doubt |= error.sqlite_errorcode == sqlite3.SQLITE_IOERR_FSYNC
            raise

    def get(self, key: str) -> Any:
        row = self._sql.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else None

    def set(self, key: str, value: object) -> None:
        self._sql.execute("REPLACE INTO meta VALUES (?, ?)", (key, json.dumps(value)))

    def append_fact(self, fact: str) -> None:
        self._sql.execute("INSERT INTO journal (fact) VALUES (?)", (fact,))

    def facts(self) -> list[str]:
        return [fact for (fact,) in self._sql.execute("SELECT fact FROM journal ORDER BY sequence")]

    def clear_facts(self) -> None:
        self._sql.execute("DELETE FROM journal")

    def add_round(self, number: int, record: str) -> None:
        self._sql.execute("INSERT INTO rounds VALUES (?, ?)", (number, record))

    def rounds(self, after: int = 0) -> list[Any]:
        return self._records("rounds WHERE round > ? ORDER BY round", after)

    def last_round(self) -> Any:
        return next(iter(self._records("rounds ORDER BY round DESC LIMIT 1")), None)

    def add_score(self, source: str, number: int, record: str) -> None:
        self._sql.execute("REPLACE INTO scores VALUES (?, ?, ?)", (source, number, record))

    def scores(self, source: str, after: int = -1) -> list[Any]:
        return self._records("scores WHERE source = ? AND round > ? ORDER BY round", source, after)

    def score(self, source: str, up_to: int) -> Any:
        """The latest score of a round that is no later than `up_to`."""
        query = "scores WHERE source = ? AND round <= ? ORDER BY round DESC LIMIT 1"
        return next(iter(self._records(query, source, up_to)), None)

    def _records(self, source: str, *values: object) -> list[Any]:
        rows = self._sql.execute(f"SELECT record FROM {source}", values)
        return [json.loads(record) for (record,) in rows]
