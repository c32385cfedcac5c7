"""Who is let in. Commands and the running server share access.db."""

import hashlib
import logging
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from trisafed.common.errors import TrisaFedError, Unauthorized
from trisafed.common.invite import Entrance, Invite
from trisafed.common.plugins import suggestion
from trisafed.common.protocol import check_name
from trisafed.server.storage.checked import CheckedTables, is_blank

log = logging.getLogger("trisafed")

_SCHEMA = """
CREATE TABLE IF NOT EXISTS entrance (id INTEGER PRIMARY KEY CHECK (id = 1), record TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS credentials (
    hash TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    seats INTEGER,  -- set for a fleet invite
    fleet TEXT,     -- set for a device: the hash of the invite that enrolled it
    revoked INTEGER NOT NULL DEFAULT 0
);
CREATE UNIQUE INDEX IF NOT EXISTS live_names ON credentials (name) WHERE NOT revoked;
CREATE INDEX IF NOT EXISTS fleets ON credentials (fleet);
"""
_SHORTEST_DEVICE_SECRET = 32


class _Credential(NamedTuple):
    hash: str
    name: str
    seats: int | None = None
    fleet: str | None = None
    revoked: int = 0


_COLUMNS = {"entrance": ("id", "record"), "credentials": _Credential._fields}


def _hash(secret: str) -> str:
    # Secrets are 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


class Access:
    def __init__(self, state: Path, create: bool = False) -> None:
        """With `create`, which is for the folder's server alone, it is made or migrated."""
        self._path = path = state / "access.db"
        if not create and is_blank(path):
            raise TrisaFedError(
                f"no server has used {state} yet, or {path} is lost. Start one there first,"
                " without --insecure"
            )
        if not path.exists():
            path.touch(mode=0o600)
        self._sql = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._tables = CheckedTables(path, self._sql, _COLUMNS)
        self._lock = threading.RLock()
        try:
            with self._tables.reading():
                self._open(create)
        except BaseException:
            self._sql.close()
            raise

    def _open(self, create: bool) -> None:
        self._sql.execute("PRAGMA synchronous = EXTRA")
        self._sql.execute("PRAGMA fullfsync = ON")  # for macOS
        if self._sql.execute("SELECT 1 FROM sqlite_schema WHERE name = 'ledger'").fetchone():
            self._tables.keep_ledger()
        elif self._sql.execute("PRAGMA user_version").fetchone()[0]:
            raise self._tables.damaged("it has lost its ledger")
        elif create:
            # A write-ahead log that went missing would take revocations with it, unnoticed.
            self._sql.execute("PRAGMA journal_mode = DELETE")
            with self._sql:
                self._sql.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} PRAGMA user_version = 1;")
                self._tables.add_checksums()
            self._tables.keep_ledger()

    def check(self) -> Entrance | None:
        """Reads the whole file. There is no entrance until a server has started."""
        with self._lock, self._sql, self._tables.reading():
            self._sql.execute("BEGIN")
            self._tables.check()
            if not self._sql.execute("SELECT 1 FROM sqlite_schema").fetchone():
                return None
            return self.entrance() if list(self._tables.rows("entrance")) else None

    def copy_to(self, folder: Path) -> None:
        (folder / self._path.name).touch(mode=0o600)
        with self._lock, closing(sqlite3.connect(folder / self._path.name)) as copy:
            self._sql.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")  # which a read-only disk can open

    def close(self) -> None:
        with self._lock:
            self._sql.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock, self._sql:
            self._sql.execute("BEGIN IMMEDIATE")
            yield

    def _credentials(self, condition: str, *values: object) -> list[_Credential]:
        with self._lock:
            rows = self._tables.rows("credentials", f"WHERE {condition}", *values)
            return list(map(_Credential._make, rows))

    def set_entrance(self, entrance: Entrance) -> None:
        with self._writing():
            if self.names() and (before := self.entrance().address) != entrance.address:
                log.warning(
                    "earlier invites point to %s; if that does not lead here, set `address` in"
                    " each to %s",
                    before,
                    entrance.address,
                )
            self._tables.put("entrance", [(1, entrance.model_dump_json())])

    def entrance(self) -> Entrance:
        with self._lock:
            for _, record in self._tables.rows("entrance"):
                return Entrance.model_validate_json(record)
        raise TrisaFedError("the server has not finished starting; try again")

    def invite(self, name: str, out: Path, devices: int | None = None) -> Invite:
        """Write an invite for one device, or for a fleet of that many."""
        check_name(name if devices is None else f"{name}-{devices}")
        secret = secrets.token_urlsafe(32)
        with self._writing():
            entrance = self.entrance().model_dump()
            if name in self.names():
                raise TrisaFedError(f"'{name}' has an invite already; revoke it to make a new one")
            if out.exists():
                raise TrisaFedError(f"{out} exists; remove it, or choose another file with --out")
            self._tables.put("credentials", [_Credential(_hash(secret), name, devices)], "INSERT")
            invite = Invite(name=name, secret=secret, fleet=devices is not None, **entrance)
            invite.save(out)
        return invite

    def confirm(self, name: str, path: Path, devices: int | None) -> Invite:
        """The invite in `path`, if it is live and is the one that these arguments would make."""
        invite = Invite.load(path)
        try:
            found, seats = self._look_up(_hash(invite.secret))
        except Unauthorized as error:
            raise TrisaFedError(f"{path} exists, but {error}; remove it to make another") from None
        if (found, seats) != (name, devices):
            size = f"--devices {seats}" if seats else "no --devices"
            raise TrisaFedError(f"{path} exists, but was made for '{found}' with {size}")
        return invite

    def names(self) -> list[str]:
        return [credential.name for credential in self._credentials("NOT revoked")]

    def revoke(self, name: str) -> list[str]:
        """Returns the names shut out. A fleet's name shuts out all of its devices."""
        with self._writing():
            if name not in (names := self.names()):
                hint = f"; {suggestion(name, names)}" if names else ""
                raise TrisaFedError(f"'{name}' has no invite to revoke{hint[:300]}")
            (own,) = self._credentials("name = ? AND NOT revoked", name)
            shut_out = self._credentials("? IN (hash, fleet)", own.hash)
            self._tables.put("credentials", [each._replace(revoked=1) for each in shut_out])
            return sorted(set(names) - set(self.names()))

    def revoked(self) -> set[str]:
        """Asked often, so with no checksums. They are checked when a credential is next used."""
        with self._lock, self._tables.reading():
            rows = self._sql.execute("SELECT hash FROM credentials WHERE revoked")
            return {credential for (credential,) in rows}

    def identify(self, secret: str, device: str) -> tuple[str, str]:
        """The caller's name, and the hash of its credential."""
        name, seats = self._look_up(credential := _hash(secret))
        if seats is None:
            return name, credential
        if len(device) < _SHORTEST_DEVICE_SECRET:
            raise Unauthorized("a fleet invite needs the device's own secret as well")
        own = _hash(f"{secret} {device}")
        with self._lock:
            if not self._credentials("hash = ?", own):
                self._enrol(own, credential, name, seats)
        return self._look_up(own)[0], own

    def _look_up(self, credential: str) -> tuple[str, int | None]:
        if not (found := self._credentials("hash = ?", credential)):
            raise Unauthorized("this server knows no such invite")
        _, name, seats, _, revoked = found[0]
        if revoked:
            raise Unauthorized(f"the invite of '{name}' has been revoked")
        return name, seats

    def _enrol(self, credential: str, fleet: str, fleet_name: str, seats: int) -> None:
        with self._writing():
            self._look_up(fleet)  # it may have been revoked in the meantime
            query = "SELECT count(*) + 1 FROM credentials WHERE fleet = ?"
            (number,) = self._sql.execute(query, (fleet,)).fetchone()
            if number > seats:
                raise Unauthorized(
                    f"the invite '{fleet_name}' has enrolled all its {seats} devices"
                )
            while self._credentials("name = ? AND NOT revoked", f"{fleet_name}-{number}"):
                number += 1
            device = _Credential(credential, f"{fleet_name}-{number}", fleet=fleet)
            self._tables.put("credentials", [device], "INSERT")
