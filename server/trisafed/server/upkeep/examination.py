"""Reading every byte of a state folder against its checksums, and copying what is sound."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal

from trisafed.common.errors import TrisaFedError
from trisafed.server.integrity import Damaged
from trisafed.server.learning.uploads import check_stored
from trisafed.server.network.access import Access
from trisafed.server.network.entry import check_entry, gives_invites
from trisafed.server.storage.contents import Contents
from trisafed.server.storage.database import HISTORY, Database
from trisafed.server.storage.folder import Folder, remove_others

_ATTEMPTS = 50


@dataclass
class Findings:
    damage: list[Damaged] = field(default_factory=list)
    has_index: bool = False  # whether run.db still says what the run consists of
    is_current: bool = True  # whether it is sure to hold the run's last updates
    has_checksums: bool = False
    damaged_tables: list[str] = field(default_factory=list)
    contents: Contents | None = None
    roll_backs: dict[int, int] = field(default_factory=dict)
    lost_files: set[str] = field(default_factory=set)  # in models/ and uploads/
    has_lost_invites: bool = False

    @contextmanager
    def noting(self, on_damage: Callable[[], object] = lambda: None) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            if str(error) not in map(str, self.damage):
                self.damage.append(error)
            on_damage()


def examine(
    folder: Folder, copy: Folder | None = None, index: Literal["copy", "salvage"] = "copy"
) -> Findings:
    """Changes nothing in `folder`, which may be live. A `copy` is of one instant.

    It gets the sound files, and run.db if all is sound. To `salvage` gives it the sound rows.
    """
    sound: set[str] = set()  # no name comes twice, so these need no second look
    for _ in range(_ATTEMPTS):
        findings = Findings()
        with findings.noting(), closing(_open(folder, findings)) as database:
            with database.transaction():
                _read_index(folder, database, findings)
                unsure = _check_files(folder, copy, findings, sound)
                # A live server replaces files, and overwrites the uploads that it has done with.
                if unsure and findings.is_current and not unsure <= _listed_now(folder):
                    continue
                if findings.lost_files:
                    findings.roll_backs = database.roll_backs()
                    findings.damage += filter(None, [database.doubt()])
                _check_history(database, findings)
                with findings.noting(partial(setattr, findings, "has_lost_invites", True)):
                    check_entry(folder.path, gives_invites(database))
                if copy and index == "salvage":
                    with closing(Database(copy.path, create=True, despite_mark=True)) as target:
                        target.salvage(database, {"journal"} & {*findings.damaged_tables})
                elif copy and not findings.damage:
                    database.copy_to(copy.path)
            if copy:
                listed = _names(findings.contents) - findings.lost_files
                remove_others(copy.models, listed)
                remove_others(copy.uploads, listed)
                if not findings.has_lost_invites:
                    copy_entry(folder.path, copy.path)
        return findings
    raise TrisaFedError(
        f"the server replaces the files in {folder.path} faster than they can be read; try again"
        " after `trisafed pause`"
    )


def copy_entry(state: Path, target: Path) -> None:
    """The files that invites and the dashboard's link rest on."""
    for name in ("authority.pem", "dashboard.token"):
        if (state / name).exists():
            _copy_privately(state / name, target / name)
    if (state / "access.db").exists():
        with closing(Access(state)) as access:
            access.copy_to(target)


def _copy_privately(source: Path, target: Path) -> None:
    target.touch(mode=0o600)
    shutil.copyfile(source, target)


def _open(folder: Folder, findings: Findings) -> Database:
    with findings.noting(partial(setattr, findings, "is_current", False)):
        return Database(folder.path, read_only=True)
    return Database(folder.path, read_only=True, despite_mark=True)


def _read_index(folder: Folder, database: Database, findings: Findings) -> None:
    database.check("meta")
    with findings.noting(partial(findings.damaged_tables.append, "journal")):
        database.check("journal")
    findings.is_current &= not findings.damaged_tables
    findings.contents = Contents.read(folder, database, with_journal=not findings.damaged_tables)
    findings.has_index, findings.has_checksums = True, database.mark() is not None


def _check_history(database: Database, findings: Findings) -> None:
    before = len(findings.damage)
    with findings.noting():
        database.check()
    if len(findings.damage) > before or findings.damaged_tables:
        for table in HISTORY:
            with findings.noting(partial(findings.damaged_tables.append, table)):
                database.check(table)


def _check_files(
    folder: Folder, copy: Folder | None, findings: Findings, sound: set[str]
) -> set[str]:
    """Returns those that are lost, or have no checksum."""
    if not (contents := findings.contents):
        return set()
    place = copy or folder  # it is the copy that has to be sound
    files = replace(contents.files, folder=place.models)
    checks: list[tuple[Path, Callable[[], None], bool]] = [
        (
            folder.uploads / update.file,
            partial(check_stored, contents.layout, update, place.open_upload),
            bool(update.checksums),
        )
        for update in contents.uploads()  # first, since they are the first to go
    ]
    for name, checksum in reversed(list(files.checksums.items())):
        checks.append((folder.models / name, partial(files.check, name), checksum is not None))
    for path, check, has_checksum in checks:
        if path.name in sound:
            continue
        with findings.noting(partial(findings.lost_files.add, path.name)):
            try:
                if copy:
                    _copy_privately(path, copy.path / path.relative_to(folder.path))
                check()
            except FileNotFoundError:
                raise Damaged(path, "is missing") from None
            except Damaged as error:
                raise Damaged(path, error.fault) from None
            if has_checksum:
                sound.add(path.name)
    return _names(contents) - sound


def _names(contents: Contents | None) -> set[str]:
    return {*contents.files.checksums, *(u.file for u in contents.uploads())} if contents else set()


def _listed_now(folder: Folder) -> set[str]:
    with closing(Database(folder.path, read_only=True)) as database, database.transaction():
        return _names(Contents.read(folder, database))
