"""SQLite tables that notice damage, which SQLite itself does not promise.

Each row has a checksum. The table `ledger` has the XOR of each table's checksums, which shows a row
that has vanished, or a page from another moment.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from operator import xor
from pathlib import Path
from typing import Any, Literal

from trisafed.server.integrity import Damaged, checksum

# The other errors are about locks, rights and room. A damaged schema gives the plain one.
_SIGNS_OF_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_SMALLEST_PAGE = 512


def is_blank(path: Path) -> bool:
    """Ask before connecting: SQLite takes such a file for a new one, and deletes its log."""
    return not path.exists() or path.stat().st_size < _SMALLEST_PAGE


def _row_checksum(table: str, *values: object) -> int:
    return checksum("\0".join(map(str, (table, *values))).encode()) >> 1  # SQLite's are signed


class CheckedTables:
    def __init__(
        self, path: Path, sql: sqlite3.Connection, columns: Mapping[str, Sequence[str]]
    ) -> None:
        self._path, self._sql, self._columns = path, sql, columns
        self.has_checksums = False  # files of earlier releases have none

    def damaged(self, cause: object) -> Damaged:
        log = Path(f"{self._path}-wal")
        return Damaged(self._path, f"{f'or {log.name} ' * log.exists()}is damaged: {cause}")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Names the file, which SQLite's errors do not."""
        try:
            yield
        except UnicodeDecodeError as error:  # SQLite's message quotes the damage
            raise self.damaged("its schema is malformed") from error
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)  # text with no UTF-8
            if code & 0xFF not in _SIGNS_OF_DAMAGE or isinstance(error, sqlite3.ProgrammingError):
                raise
            raise self.damaged(ascii(str(error)[:60])) from error

    def rows(self, table: str, condition: str = "", *values: object) -> Iterator[tuple[Any, ...]]:
        for row, is_sound, _ in self._scan(table, condition, values):
            if not is_sound:
                raise self.damaged(f"a row of '{table}' fails its checksum")
            yield row

    def sound_rows(self, table: str) -> Iterator[tuple[Any, ...]]:
        """What can be saved of a damaged table."""
        with suppress(Damaged):
            yield from (row for row, is_sound, _ in self._scan(table) if is_sound)

    def put(
        self,
        table: str,
        rows: Iterable[tuple[Any, ...]],
        verb: Literal["INSERT", "REPLACE"] = "REPLACE",
    ) -> None:
        """Each value must have the type of its column."""
        if self.has_checksums:
            rows = ((*row, _row_checksum(table, *row)) for row in rows)
        places = ", ".join("?" * (len(self._columns[table]) + self.has_checksums))
        self._sql.executemany(f"{verb} INTO {table} VALUES ({places})", rows)

    def check(self, *tables: str) -> None:
        """Reads these tables, or else the whole file. Call it in a transaction."""
        with self.reading():
            for scope in [f"('{table}')" for table in tables] or [""]:
                (verdict,) = self._sql.execute(f"PRAGMA integrity_check{scope}").fetchone()
                if verdict != "ok":
                    raise self.damaged(ascii(verdict.splitlines()[-1][:60]))
        for table in (tables or self._columns) if self.has_checksums else ():
            total = 0
            for _, is_sound, stored in self._scan(table):
                if not is_sound:
                    raise self.damaged(f"a row of '{table}' fails its checksum")
                total ^= stored
            if total != self.entry(table):
                raise self.damaged(f"'{table}' has lost rows, or holds some from another moment")

    def entry(self, name: str) -> int:
        """A number in the ledger."""
        with self.reading():
            row = self._sql.execute("SELECT value FROM ledger WHERE name = ?", (name,)).fetchone()
        if not (row and isinstance(row[0], int)):
            raise self.damaged(f"its ledger lacks '{name}'")
        return row[0]

    def set_entry(self, name: str, value: int) -> None:
        self._sql.execute("REPLACE INTO ledger VALUES (?, ?)", (name, value))

    def add_checksums(self) -> None:
        """To tables that have none. Call it in a transaction, and then `keep_ledger`."""
        self._sql.create_function("row_checksum", -1, _row_checksum)
        self._sql.execute("CREATE TABLE ledger (name TEXT PRIMARY KEY, value INT) WITHOUT ROWID")
        for table, columns in self._columns.items():
            self._sql.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
            values = ", ".join(columns)
            self._sql.execute(f"UPDATE {table} SET checksum = row_checksum('{table}', {values})")
            checksums = self._sql.execute(f"SELECT checksum FROM {table}")
            self.set_entry(table, reduce(xor, (value for (value,) in checksums), 0))

    def keep_ledger(self) -> None:
        """For a connection that writes. The triggers are its own, so others' edits show."""
        self.has_checksums = True
        with self.reading():
            self._sql.execute("PRAGMA temp_store = MEMORY")
            self._sql.execute("PRAGMA recursive_triggers = ON")  # or REPLACE deletes unnoticed
            for table in self._columns:
                for event, row in (("INSERT", "new"), ("DELETE", "old")):
                    self._sql.execute(
                        f"CREATE TEMP TRIGGER {table}_{row} AFTER {event} ON main.{table} BEGIN"
                        f" UPDATE ledger SET value = (value | {row}.checksum)"
                        f" - (value & {row}.checksum) WHERE name = '{table}'; END"
                    )

    def _scan(
        self, table: str, condition: str = "", values: Sequence[object] = ()
    ) -> Iterator[tuple[tuple[Any, ...], bool, int]]:
        """Each row, whether it is sound, and its stored checksum."""
        names = ", ".join([*self._columns[table], "checksum" if self.has_checksums else "0"])
        with self.reading():
            for row in self._sql.execute(f"SELECT {names} FROM {table} {condition}", values):
                is_sound = not self.has_checksums or _row_checksum(table, *row[:-1]) == row[-1]
                yield row[:-1], is_sound, row[-1]
