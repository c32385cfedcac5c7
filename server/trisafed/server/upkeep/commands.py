"""Verify, back up, restore and recover. Each returns what to tell the operator."""

from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import sync, write_private
from trisafed.server.network.entry import check_entry, gives_invites
from trisafed.server.rules.privacy import epsilon_after
from trisafed.server.storage.contents import Contents
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder
from trisafed.server.storage.mark import Mark, marks_in
from trisafed.server.upkeep.examination import Findings, copy_entry, examine
from trisafed.server.upkeep.going_back import go_on_from
from trisafed.server.upkeep.losses import SoundModel, last_sound_model, losses
from trisafed.server.upkeep.spending import private_rounds
from trisafed.server.upkeep.staging import staging, swap_in, sync_all


def verify(state: Path) -> str:
    findings = examine(Folder(state))
    _require_sound(state, findings)
    words = f"{state} is sound: it holds {_describe(findings.contents)}."
    if not findings.has_checksums:
        words += " Its format has no checksums, so only its structure and sizes were checked."
    return words


def backup(state: Path, out: Path) -> str:
    if out.exists() or out.is_symlink():
        raise TrisaFedError(f"{out} exists; a backup needs a new folder")
    if out.resolve().is_relative_to(state.resolve()):
        raise TrisaFedError(f"{out} would be lost with the run; choose a folder outside {state}")
    out.parent.mkdir(parents=True, exist_ok=True)
    with staging(out.parent) as staged:
        findings = examine(Folder(state), staged)
        _require_sound(state, findings)
        if findings.contents and findings.contents.settings.privacy.epsilon:
            write_private(staged.backup_sign, "Put this back with `trisafed restore`.\n")
        sync_all(staged)
        staged.path.rename(out)
    sync(out.parent)
    return f"Backed up {_describe(findings.contents)} to {out}. Keep it as private as the run."


def restore(source: Path, state: Path, spent: float | None = None) -> str:
    if source.resolve() == state.resolve():
        raise TrisaFedError(f"{state} cannot be its own backup")
    folder = Folder(state)
    with folder.claim(), staging(state) as staged:
        findings = examine(Folder(source), staged)
        _require_sound(source, findings)
        words = [f"Restored {_describe(findings.contents)} into {state}."]
        with closing(Database(staged.path)) as database:
            database.migrate()
            later = _progress(folder, database)
            if contents := Contents.read(staged, database):
                now = contents.last_state()
                count = _rounds_to_charge(folder, contents, later, spent)
                if count > now.private_rounds or contents.files.lacks_checksums:
                    sound = SoundModel(now.version, contents)
                    go_on_from(staged, database, contents, sound, set(), count)
                words += _privacy(contents, count)
            if later and _take_entry(folder, staged):
                with database.transaction():
                    database.set("invites", True)
                words.append("Later invites and revocations stand.")
            elif gives_invites(database):
                words.append(
                    "Invites are as they were then: revoke again any that you revoked since."
                )
            _succeed(folder, database)
        words += _set_aside(swap_in(staged, folder))
        folder.backup_sign.unlink(missing_ok=True)
        return " ".join(words)


def recover(state: Path, spent: float | None = None) -> str:
    folder = Folder(state)
    if not state.is_dir():
        raise TrisaFedError(f"there is no folder {state}")
    with folder.claim(), staging(state) as staged:
        findings = examine(folder, staged, "salvage")
        if not findings.damage:
            return f"{state} is sound, and stays as it is."
        if (lost := losses(findings)) is None:
            raise _report(state, findings)
        words = [f"Recovered {state}.", f"It has lost {'; '.join(lost) or 'nothing'}."]
        with closing(Database(staged.path)) as database:
            with database.transaction():
                database.set("invites", gives_invites(database) and not findings.has_lost_invites)
            if findings.contents:
                files = replace(findings.contents.files, folder=staged.models)
                contents = replace(findings.contents, files=files)
                with database.transaction():
                    files.store(database)
                count = _rounds_to_charge(folder, contents, _progress(folder, database), spent)
                sound = last_sound_model(findings, contents)
                assert sound
                go_on_from(staged, database, contents, sound, findings.lost_files, count)
                words += _privacy(contents, count)
            _succeed(folder, database)
        return " ".join([*words, *_set_aside(swap_in(staged, folder))])


def _progress(folder: Folder, database: Database) -> list[Mark]:
    """How far the run of `database` had come in `folder`. Empty if that cannot be told."""
    own = database.mark()
    assert own
    marks = [mark for mark in marks_in(folder.path) if mark.run == own.run and mark.commits]
    # A mark can lag, and formats 1 and 2 have none.
    with (
        suppress(TrisaFedError),
        closing(Database(folder.path, read_only=True, despite_mark=bool(marks))) as there,
        there.transaction(),
    ):
        there.check("meta", "journal")
        if there.get("run") == database.get("run"):
            contents = Contents.read(folder, there)
            rounds = contents.last_state().private_rounds if contents else 0
            marks.append((there.mark() or own)._replace(private_rounds=rounds))
    return marks


def _rounds_to_charge(
    folder: Folder, contents: Contents, progress: list[Mark], spent: float | None
) -> int:
    known = max([contents.last_state().private_rounds, *(mark.private_rounds for mark in progress)])
    # A backup that was copied there by hand knows nothing of later rounds either.
    is_backup = folder.backup_sign.exists() and len(marks_in(folder.path)) < 2
    return private_rounds(contents.settings.privacy, known, bool(progress) and not is_backup, spent)


def _succeed(folder: Folder, database: Database) -> None:
    """So that a run.db from before, were it copied back, is refused as an older copy."""
    own = database.mark()
    assert own
    marks = (own, *marks_in(folder.path), *_progress(folder, database))
    database.succeed(own._replace(commits=max(mark.commits for mark in marks) + 1))


def _take_entry(folder: Folder, staged: Folder) -> bool:
    """The folder's own invites are the newer ones, if they are sound."""
    try:
        check_entry(folder.path, is_expected=True)
    except TrisaFedError:
        return False
    (staged.path / "access.db").unlink(missing_ok=True)
    copy_entry(folder.path, staged.path)
    return True


def _require_sound(state: Path, findings: Findings) -> None:
    if findings.damage:
        raise _report(state, findings)


def _report(state: Path, findings: Findings) -> TrisaFedError:
    lines = [f"{state} is damaged.", *(f"  {d.path} {d.fault}." for d in findings.damage)]
    restoring = f"`trisafed restore BACKUP {state}`"
    if (lost := losses(findings)) is None:
        lines.append(
            f"It cannot go on from what is left. Put those files back, or use {restoring}."
        )
    else:
        lines += [
            f"Put those files back, or use {restoring}. Or else `trisafed recover {state}` goes on"
            f" from what is sound. It deletes no file, and loses{':' if lost else ' nothing.'}",
            *(f"  {words}" for words in lost),
        ]
    return TrisaFedError("\n".join(lines))


def _describe(contents: Contents | None) -> str:
    if contents is None:
        return "a run that has no model yet"
    return f"the run at round {contents.last_state().version}"


def _privacy(contents: Contents, rounds: int) -> list[str]:
    privacy = contents.settings.privacy
    return [f"ε={epsilon_after(rounds, privacy):.3g} stays spent."] if privacy.epsilon else []


def _set_aside(place: Path | None) -> list[str]:
    return [f"The files that were there are in {place}."] if place else []
