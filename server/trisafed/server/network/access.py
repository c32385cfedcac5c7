"""Who is let in. Commands and the running server share access.db."""

import hashlib
import logging
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trisafed.common.errors import TrisaFedError, Unauthorized
from trisafed.common.invite import Entrance, Invite
from trisafed.common.plugins import suggestion
from trisafed.common.protocol import check_name

log = logging.getLogger("trisafed")

_SCHEMA = """
PRAGMA journal_mode = WAL;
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


def _hash(secret: str) -> str:
    # Secrets are 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


class Access:
    def __init__(self, state: Path, create: bool = False) -> None:
        path = state / "access.db"
        if not create and not path.exists():
            raise TrisaFedError(
                f"no server has used {state} yet. Start one there first, without --insecure"
            )
        path.touch(mode=0o600)
        self._sql = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._sql.executescript(_SCHEMA)
        self._lock = threading.RLock()

    def close(self) -> None:
        with self._lock:
            self._sql.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock, self._sql:
            self._sql.execute("BEGIN IMMEDIATE")
            yield

    def _column(self, query: str, *values: object) -> list[str]:
        with self._lock:
            return [value for (value,) in self._sql.execute(query, values)]

    def set_entrance(self, entrance: Entrance) -> None:
        with self._writing():
            if self.names() and (before := self.entrance().address) != entrance.address:
                log.warning(
                    "earlier invites point to %s; if that does not lead here, set `address` in"
                    " each to %s",
                    before,
                    entrance.address,
                )
            self._sql.execute("REPLACE INTO entrance VALUES (1, ?)", (entrance.model_dump_json(),))

    def entrance(self) -> Entrance:
        for record in self._column("SELECT record FROM entrance"):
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
            self._sql.execute(
                "INSERT INTO credentials (hash, name, seats) VALUES (?, ?, ?)",
                (_hash(secret), name, devices),
            )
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
        return self._column("SELECT name FROM credentials WHERE NOT revoked")

    def revoke(self, name: str) -> list[str]:
        """Returns the names shut out. A fleet's name shuts out all of its devices."""
        with self._writing():
            if name not in (names := self.names()):
                hint = f"; {suggestion(name, names)}" if names else ""
                raise TrisaFedError(f"'{name}' has no invite to revoke{hint[:300]}")
            (credential,) = self._column(
                "SELECT hash FROM credentials WHERE name = ? AND NOT revoked", name
            )
            self._sql.execute(
                "UPDATE credentials SET revoked = 1 WHERE ? IN (hash, fleet)", (credential,)
            )
            return sorted(set(names) - set(self.names()))

    def revoked(self) -> set[str]:
        return set(self._column("SELECT hash FROM credentials WHERE revoked"))

    def identify(self, secret: str, device: str) -> tuple[str, str]:
        """The caller's name, and the hash of its credential."""
        name, seats = self._look_up(credential := _hash(secret))
        if seats is None:
            return name, credential
        if len(device) < _SHORTEST_DEVICE_SECRET:
            raise Unauthorized("a fleet invite needs the device's own secret as well")
        own = _hash(f"{secret} {device}")
        with self._lock:
            if not self._column("SELECT name FROM credentials WHERE hash = ?", own):
                self._enrol(own, credential, name, seats)
        return self._look_up(own)[0], own

    def _look_up(self, credential: str) -> tuple[str, int | None]:
        query = "SELECT name, seats, revoked FROM credentials WHERE hash = ?"
        with self._lock:
            row = self._sql.execute(query, (credential,)).fetchone()
        if row is None:
            raise Unauthorized("this server knows no such invite")
        name, seats, revoked = row
        if revoked:
            raise Unauthorized(f"the invite of '{name}' has been revoked")
        return name, seats

    def _enrol(self, credential: str, fleet: str, fleet_name: str, seats: int) -> None:
        with self._writing():
            self._look_up(fleet)  # it may have been revoked in the meantime
            number = len(self._column("SELECT name FROM credentials WHERE fleet = ?", fleet)) + 1
            if number > seats:
                raise Unauthorized(
                    f"the invite '{fleet_name}' has enrolled all its {seats} devices"
                )
            taken = set(self.names())
            while f"{fleet_name}-{number}" in taken:
                number += 1
            self._sql.execute(
                "INSERT INTO credentials (hash, name, fleet) VALUES (?, ?, ?)",
                (credential, f"{fleet_name}-{number}", fleet),
            )
