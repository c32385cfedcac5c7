"""run.db: the facts of a run, its history and its scores. Reading it needs no torch."""

import json
import os
import re
import secrets
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import sync
from trisafed.server.integrity import Damaged
from trisafed.server.storage.checked import CheckedTables, is_blank
from trisafed.server.storage.mark import Mark, marks_in, move_mark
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
    "",  # format 3 adds checksums and the mark, and has other records: see migration.py
)
_FIRST_CHECKED = 3
_COLUMNS = {
    "meta": ("key", "value"),
    "journal": ("sequence", "fact"),
    "rounds": ("round", "record"),
    "scores": ("source", "round", "record"),
    "clients": ("name", "record"),
    "activity": ("client", "at", "state"),
}
HISTORY = ("rounds", "scores", "clients", "activity")  # a run can go on without these tables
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
    for file in path.parent.glob(f"{path.name}*"):
        with suppress(FileNotFoundError, PermissionError):  # on a volume that keeps no modes
            file.chmod(0o600)


def _run_number(run_id: str | None) -> int:
    """The mark's. All copies of a run get the same, whenever they are migrated."""
    return int(run_id[:12] if run_id else secrets.token_hex(6), 16)


class Database:
    def __init__(
        self,
        folder: Path,
        create: bool = False,
        read_only: bool = False,
        despite_mark: bool = False,
    ) -> None:
        """Close a `read_only` one soon: it may not notice a server that starts later.

        With `create`, a folder that holds no run gets a new run.db, which is open for writing.
        """
        self.path = folder / "run.db"
        # After a failed sync, a write that was rolled back may yet be found whole on the disk.
        self.is_in_doubt = False
        self.format = 0
        self._is_writable = False
        if create:
            _make_private(self.path)
        self._open(despite_mark)
        if not self.format:
            if not (create and despite_mark):
                self._require_no_run()
            if not create:
                raise TrisaFedError(f"{folder} holds no run; give the server's --state folder")
            self.open_for_writing()
            self.migrate()
        elif not read_only:
            self.open_for_writing()

    def _open(self, despite_mark: bool) -> None:
        """Without writing: a writer that closes would fold a damaged log in, and delete it."""
        while True:
            self._marks = marks_in(self.path.parent)  # first, since the mark follows run.db
            try:
                if not is_blank(self.path):
                    self._connect(_connect_read_only)
                if not despite_mark:
                    self._require_mark()
                if not self.format:
                    self.close()
                return
            except BaseException as error:
                self.close()
                # A live server's mark can be missed, or seen twice, while it is being renamed.
                if not isinstance(error, Damaged) or marks_in(self.path.parent) == self._marks:
                    raise

    def _connect(self, connect: Callable[[Path], sqlite3.Connection]) -> None:
        try:
            self._sql = connect(self.path)
            self._tables = CheckedTables(self.path, self._sql, _COLUMNS)
            with self._tables.reading():
                self.format = int(self._sql.execute("PRAGMA user_version").fetchone()[0])
                has_tables = self._sql.execute("SELECT 1 FROM sqlite_schema").fetchone()
        except sqlite3.DatabaseError as error:
            raise TrisaFedError(f"cannot open {self.path}: {error}") from error
        if self.format > FORMAT:
            raise TrisaFedError(
                f"{self.path}, with run.db-wal if there is one, has format {self.format}; upgrade"
                " trisafed to open it"
            )
        if self.format < 0 or bool(self.format) != bool(has_tables):
            raise self._tables.damaged("its format does not fit its tables")
        self._tables.has_checksums = self.format >= _FIRST_CHECKED

    def _require_mark(self) -> None:
        folder, marks = self.path.parent, self._marks
        if len(marks) > 1:
            raise Damaged(
                folder,
                "holds files from several moments, as when a backup is copied over a run: it has"
                f" {' and '.join(mark.name for mark in marks)}",
            )
        if not (own := self.mark()):
            if marks and marks[0].commits:
                raise self._lost()
            if self.format and self._is_behind_its_files():
                raise Damaged(
                    self.path,
                    "is older than the files beside it: it is an older copy, or run.db-wal is"
                    " missing, cut short or damaged",
                )
        elif not marks:
            raise Damaged(folder / "mark-*", "is missing, so run.db may have lost its last updates")
        elif own.run != marks[0].run:
            raise self._tables.damaged(f"it is not of the run that {marks[0].name} is of")
        elif own.commits < marks[0].commits:
            raise Damaged(
                self.path,
                f"has {own.commits} of the {marks[0].commits} commits that {marks[0].name} counts:"
                " it is an older copy, or run.db-wal is missing, cut short or damaged",
            )

    def _is_behind_its_files(self) -> bool:
        """Formats 1 and 2 have no mark, but a file's round is in the history before the file is."""
        folder = self.path.parent
        names = (re.match(r"(?:snapshot|kept|best)-(\d+)", p.name) for p in folder.glob("models/*"))
        latest = max((int(name[1]) for name in names if name), default=0)
        if any(folder.glob("uploads/*")) and not self.get("snapshot"):
            return True
        return latest > int((self.last_round() or {}).get("round", 0))

    def _require_no_run(self) -> None:
        """Starting afresh beside a run's files would delete them."""
        folder = self.path.parent
        if any(mark.commits for mark in self._marks):
            raise self._lost()
        for stray in (*folder.glob("models/*"), *folder.glob("uploads/*")):
            if self.path.exists():
                raise self._lost()
            raise TrisaFedError(f"{folder} holds {stray} but no run.db; use another --state")

    def _lost(self) -> Damaged:
        fault = (
            "is empty, or run.db-wal is missing or damaged" if self.path.exists() else "is missing"
        )
        if self.format:
            fault = "or run.db-wal is damaged, or is from before the run was migrated"
        advice = "Put the file back, or restore a backup with `trisafed restore`"
        return Damaged(self.path, f"{fault}, though the folder has held a run", advice)

    def mark(self) -> Mark | None:
        """How far this file has come. Formats 1 and 2 do not say."""
        if self.format < _FIRST_CHECKED:
            return None
        return Mark(*map(self._tables.entry, Mark._fields))

    def doubt(self) -> Damaged | None:
        """For when a file that it lists is lost: it may be the one that is out of place.

        By itself, to be ahead of the mark is no damage, since a crash can leave it so.
        """
        own, marks = self.mark(), marks_in(self.path.parent)
        if not (own and marks and own.commits > marks[-1].commits):
            return None
        return Damaged(self.path, "or run.db-wal may be a later copy than the rest of the folder")

    def open_for_writing(self) -> None:
        if self._is_writable:
            return
        self.close()
        if not self.path.exists():
            self.path.touch(mode=0o600)
        self._connect(partial(sqlite3.connect, isolation_level=None, check_same_thread=False))
        self._is_writable = True
        self._sql.execute("PRAGMA fullfsync = ON")  # for macOS
        self._sql.execute("PRAGMA journal_mode = WAL")
        if self._tables.has_checksums:
            self._tables.keep_ledger()

    def run_id(self) -> str:
        """A new run's starts with its mark's number, as a migrated run's does."""
        mark = self.mark()
        assert mark
        return str(self.get("run") or f"{mark.run:012x}{secrets.token_hex(10)}")

    def migrate(self) -> None:
        """Bring the file to today's format, all or nothing. For the folder's server alone."""
        if self.format == FORMAT:
            return
        folder = self.path.parent
        mark = Mark(_run_number(self.get("run") if self.format else None), 0, 0)
        move_mark(folder, mark)  # first, since a file of today's format is refused without one
        sync(folder)
        with self._sql:
            steps = "".join(_STEPS[self.format :])
            self._sql.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT};")
            self._tables.add_checksums()
            self._enter(mark)
        self.format = FORMAT
        self._tables.keep_ledger()

    def close(self) -> None:
        if hasattr(self, "_sql"):
            self._sql.close()

    @contextmanager
    def transaction(self, durable: bool = True) -> Iterator[None]:
        """All or nothing, and one view of the file. If durable, it survives a power cut too."""
        self._sql.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        changes, mark = self._sql.total_changes, None
        try:
            with self._sql:
                self._sql.execute("BEGIN")
                yield
                if self._sql.total_changes == changes:
                    self._sql.rollback()  # a commit fails if a read has met damage
                elif durable and (mark := self.mark()):
                    mark = mark._replace(commits=mark.commits + 1)
                    self._tables.set_entry("commits", mark.commits)
        except sqlite3.OperationalError as error:
            self.is_in_doubt |= error.sqlite_errorcode == sqlite3.SQLITE_IOERR_FSYNC
            raise
        if mark:
            with suppress(OSError):  # the commit stands, and a mark may lag
                move_mark(self.path.parent, mark)

    def count_private_rounds(self, count: int) -> None:
        self._tables.set_entry("private_rounds", count)

    def succeed(self, mark: Mark) -> None:
        """Go on from a mark, so that any run.db that has it counts as an older copy."""
        with self.transaction():
            self._enter(mark)

    def _enter(self, mark: Mark) -> None:
        for name, value in mark._asdict().items():
            self._tables.set_entry(name, value)

    def check(self, *tables: str) -> None:
        """Reads these tables, or else the whole file. Call it in a transaction."""
        if all(map(self._has, tables)):
            self._tables.check(*tables)

    def _has(self, table: str) -> bool:
        return self.format > 1 or table not in ("clients", "activity")

    def copy_to(self, folder: Path) -> None:
        """As the transaction sees it, in its own format."""
        (folder / self.path.name).touch(mode=0o600)
        with closing(sqlite3.connect(folder / self.path.name)) as copy:
            self._sql.backup(copy)
        if mark := self.mark():
            move_mark(folder, mark)

    def salvage(self, source: "Database", without: Collection[str]) -> None:
        """Take the sound rows of another file's tables."""
        source._sql.text_factory = lambda text: text.decode(errors="replace")
        with self.transaction():
            for table in _COLUMNS.keys() - without:
                self._tables.put(table, source._tables.sound_rows(table))
            self._tables.set_entry("run", _run_number(self.get("run")))

    def get(self, key: str) -> Any:
        rows = list(self._tables.rows("meta", "WHERE key = ?", key))
        return json.loads(rows[0][1]) if rows else None

    def set(self, key: str, value: object) -> None:
        self._tables.put("meta", [(key, json.dumps(value))])

    def append_fact(self, fact: str) -> None:
        (last,) = self._sql.execute("SELECT max(sequence) FROM journal").fetchone()
        self._tables.put("journal", [((last or 0) + 1, fact)], "INSERT")

    def facts(self) -> list[str]:
        return [fact for _, fact in self._tables.rows("journal", "ORDER BY sequence")]

    def clear_facts(self) -> None:
        self._sql.execute("DELETE FROM journal")

    def add_round(self, number: int, record: str) -> None:
        self._tables.put("rounds", [(number, record)], "INSERT")

    def forget_rounds(self, after: int) -> None:
        for table in ("rounds", "scores"):
            self._sql.execute(f"DELETE FROM {table} WHERE round > ?", (after,))

    def rounds(self, after: int = 0, limit: int = -1) -> list[Any]:
        """With a limit, large records make for fewer."""
        return self._records("rounds", "WHERE round > ? ORDER BY round", after, limit=limit)

    def rounds_back_from(self, last: int, limit: int) -> list[Any]:
        return self._records("rounds", "WHERE round <= ? ORDER BY round DESC", last, limit=limit)

    def last_round(self) -> Any:
        return next(iter(self._records("rounds", "ORDER BY round DESC LIMIT 1")), None)

    def roll_backs(self) -> dict[int, int]:
        """The round that each restored, as far as the history is sound."""
        records = (upgraded_record(record) for _, record in self._tables.sound_rows("rounds"))
        return {r["round"]: r["restores"] for r in records if r.get("restores") is not None}

    def add_score(self, source: str, number: int, record: str) -> None:
        self._tables.put("scores", [(source, number, record)])

    def scores(self, source: str, after: int = -1, limit: int = -1) -> list[Any]:
        condition = "WHERE source = ? AND round > ? ORDER BY round"
        return self._records("scores", condition, source, after, limit=limit)

    def score(self, source: str, up_to: int) -> Any:
        """The latest score of a round that is no later than `up_to`."""
        condition = "WHERE source = ? AND round <= ? ORDER BY round DESC LIMIT 1"
        return next(iter(self._records("scores", condition, source, up_to)), None)

    def set_clients(self, clients: Iterable[dict[str, Any]]) -> None:
        self._tables.put("clients", ((client["name"], json.dumps(client)) for client in clients))

    def clients(self) -> list[Any]:
        if not self._has("clients"):
            return list((self.get("live") or {}).get("clients", ()))
        rows = self._tables.rows("clients", "ORDER BY name")
        return list(json.loads(f"[{','.join(record for _, record in rows)}]"))

    def add_activity(self, changes: Iterable[tuple[str, float, str]]) -> None:
        """Each change is a client, a time on the run's clock, and its state from then on."""
        self._tables.put("activity", ((client, float(at), state) for client, at, state in changes))

    def forget_activity(self, after: float) -> None:
        query = "DELETE FROM activity WHERE client IN (SELECT name FROM clients) AND at > ?"
        self._sql.execute(query, (after,))

    def activity(self, client: str, start: float, end: float, limit: int) -> list[Any]:
        """A client's last changes up to `end`, back to the one in force at `start`."""
        if not self._has("activity"):
            return []
        condition = "WHERE client = ? AND at <= ? ORDER BY at DESC LIMIT ?"
        changes = []
        for _, at, state in self._tables.rows("activity", condition, client, end, limit):
            changes.append((at, state))
            if at <= start:
                break
        return changes[::-1]

    def _records(self, table: str, condition: str, *values: object, limit: int = -1) -> list[Any]:
        records, size = [], 0
        for *_, record in self._tables.rows(table, condition, *values):
            records.append(upgraded_record(record))
            size += len(record)
            if limit > 0 and (len(records) == limit or size > _PAGE_BYTES):
                break
        return records
