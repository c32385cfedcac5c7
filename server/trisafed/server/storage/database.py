"""run.db: the facts of a run, its history and its scores. Reading it needs no torch."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trisafed.common.errors import TrisaFedError
from trisafed.server.storage.migration import upgraded_record

# Step n takes a file from format n to the next. A new file goes through them all.
_STEPS = (
    """
    CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE journal (sequence INTEGER PRIMARY KEY, fact TEXT NOT NULL);
    CREATE TABLE rounds (round INTEGER PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE scores (
        source TEXT, round INTEGER, record TEXT NOT NULL, PRIMARY KEY (source, round)
    );
    """,
    """
    CREATE TABLE clients (name TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE activity (
        client TEXT, at REAL, state TEXT NOT NULL, PRIMARY KEY (client, at)
    ) WITHOUT ROWID;
    INSERT INTO clients SELECT json_extract(client.value, '$.name'), client.value
        FROM meta, json_each(meta.value, '$.clients') AS client WHERE meta.key = 'live';
    DELETE FROM meta WHERE key = 'live';
    """,
    "",  # format 3 has the same tables, and other records: see migration.py
)
FORMAT = len(_STEPS)
DISK_ERRORS = (OSError, sqlite3.OperationalError)
_PAGE_BYTES = 2**20


def _connect_read_only(path: Path) -> sqlite3.Connection:
    """SQLite's own read-only mode makes a log and its index, or fails where it cannot."""
    has_log, has_index = (Path(f"{path}-{suffix}").exists() for suffix in ("wal", "shm"))
    options = "mode=ro" if has_log else "immutable=1"
    # Without locks, SQLite deletes an empty log on closing, even one that a server has just made.
    if is_bare_copy := has_log and not has_index and not os.access(path.parent, os.W_OK):
        options += "&vfs=unix-none"
    sql = sqlite3.connect(f"{path.absolute().as_uri()}?{options}", uri=True, isolation_level=None)
    if is_bare_copy:
        sql.execute("PRAGMA locking_mode = EXCLUSIVE")  # which keeps the log's index in memory
    return sql


def _make_private(path: Path) -> None:
    """The folder may have been made by the user. SQLite gives new logs their database's mode."""
    path.touch(mode=0o600)
    for file in path.parent.glob(f"{path.name}*"):
        with suppress(FileNotFoundError, PermissionError):  # on a volume that keeps no modes
            file.chmod(0o600)


class Database:
    def __init__(self, folder: Path, create: bool = False, read_only: bool = False) -> None:
        """Close a `read_only` one soon: it may not notice a server that starts later."""
        path = folder / "run.db"
        # After a failed sync, a write that was rolled back may yet be found whole on the disk.
        self.is_in_doubt = False
        missing = TrisaFedError(f"{folder} holds no run; give the server's --state folder")
        if not create and not path.exists():
            raise missing
        try:
            if read_only:
                self._sql = _connect_read_only(path)
            else:
                if create:
                    _make_private(path)
                self._sql = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            if not self.format and create:
                self._sql.execute("PRAGMA journal_mode = WAL")
                self.migrate()
        except sqlite3.DatabaseError as error:
            raise TrisaFedError(f"cannot open {path}: {error}") from error
        if not (found := self.format):
            raise missing
        if found > FORMAT:
            raise TrisaFedError(f"{folder} has format {found}; upgrade trisafed to open it")

    @property
    def format(self) -> int:
        return int(self._sql.execute("PRAGMA user_version").fetchone()[0])

    def migrate(self) -> None:
        """Bring the file to today's format, all or nothing. For the folder's server alone."""
        if self.format < FORMAT:
            steps = "".join(_STEPS[self.format :])
            with self._sql:
                self._sql.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT};")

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

    def rounds(self, after: int = 0, limit: int = -1) -> list[Any]:
        """With a limit, large records make for fewer."""
        return self._records("rounds WHERE round > ? ORDER BY round", after, limit=limit)

    def rounds_back_from(self, last: int, limit: int) -> list[Any]:
        return self._records("rounds WHERE round <= ? ORDER BY round DESC", last, limit=limit)

    def last_round(self) -> Any:
        return next(iter(self._records("rounds ORDER BY round DESC LIMIT 1")), None)

    def add_score(self, source: str, number: int, record: str) -> None:
        self._sql.execute("REPLACE INTO scores VALUES (?, ?, ?)", (source, number, record))

    def scores(self, source: str, after: int = -1, limit: int = -1) -> list[Any]:
        query = "scores WHERE source = ? AND round > ? ORDER BY round"
        return self._records(query, source, after, limit=limit)

    def score(self, source: str, up_to: int) -> Any:
        """The latest score of a round that is no later than `up_to`."""
        query = "scores WHERE source = ? AND round <= ? ORDER BY round DESC LIMIT 1"
        return next(iter(self._records(query, source, up_to)), None)

    def set_clients(self, clients: Iterable[dict[str, Any]]) -> None:
        rows = ((client["name"], json.dumps(client)) for client in clients)
        self._sql.executemany("REPLACE INTO clients VALUES (?, ?)", rows)

    def clients(self) -> list[Any]:
        if self.format == 1:
            return list((self.get("live") or {}).get("clients", ()))
        rows = self._sql.execute("SELECT record FROM clients ORDER BY name")
        return list(json.loads(f"[{','.join(record for (record,) in rows)}]"))

    def add_activity(self, changes: Iterable[tuple[str, float, str]]) -> None:
        """Each change is a client, a time on the run's clock, and its state from then on."""
        self._sql.executemany("REPLACE INTO activity VALUES (?, ?, ?)", changes)

    def forget_activity(self, after: float) -> None:
        query = "DELETE FROM activity WHERE client IN (SELECT name FROM clients) AND at > ?"
        self._sql.execute(query, (after,))

    def activity(self, client: str, start: float, end: float, limit: int) -> list[Any]:
        """A client's last changes up to `end`, back to the one in force at `start`."""
        if self.format == 1:
            return []
        query = "SELECT at, state FROM activity WHERE client = ? AND at <= ? ORDER BY at DESC"
        changes = []
        for change in self._sql.execute(f"{query} LIMIT ?", (client, end, limit)):
            changes.append(change)
            if change[0] <= start:
                break
        return changes[::-1]

    def _records(self, source: str, *values: object, limit: int = -1) -> list[Any]:
        records, size = [], 0
        for (record,) in self._sql.execute(f"SELECT record FROM {source}", values):
            records.append(upgraded_record(record))
            size += len(record)
            if limit > 0 and (len(records) == limit or size > _PAGE_BYTES):
                break
        return records
