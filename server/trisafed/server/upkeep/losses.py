"""What a damaged run can go on from, and what it then loses."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from trisafed.common.text import listed
from trisafed.server.rules.facts import RoundClosed, Update
from trisafed.server.storage.contents import Contents
from trisafed.server.storage.model_files import CONSTANT, round_of
from trisafed.server.upkeep.examination import Findings


@dataclass(frozen=True)
class SoundModel:
    round: int
    contents: Contents  # whose replay gives that model


def last_sound_model(findings: Findings, contents: Contents) -> SoundModel | None:
    """A round that has lost an update is lost whole, and so are those that were built on it.

    In a private run, to fold the rest with the same noise would give that update away.
    """
    files, lost = contents.files, findings.lost_files
    version = contents.first_state().version
    if CONSTANT in lost:
        return None
    if files.snapshot in lost:
        kept = {at: name for at, name in files.kept.items() if name not in lost}
        if (at := _latest_ancestor(set(kept), version, findings.roll_backs)) is None:
            return None
        return SoundModel(at, replace(contents, files=replace(files, snapshot=kept[at]), facts=()))
    for closed, updates in contents.rounds():
        if closed and _rests_on(closed, updates, contents) & lost:
            facts = contents.facts[: contents.facts.index(closed)]
            return SoundModel(version, replace(contents, facts=facts))
        version = closed.round if closed else version
    return SoundModel(version, contents)


def _rests_on(closed: RoundClosed, updates: list[Update], contents: Contents) -> set[str]:
    if closed.restores is not None:
        return {contents.files.kept.get(closed.restores, "")}
    counted = {share.task for share in closed.shares if share.weight}
    return {update.file for update in updates if update.task in counted}


def _latest_ancestor(kept: set[int], version: int, roll_backs: dict[int, int]) -> int | None:
    """A model that the operator has rolled back from must not return."""
    while version not in kept:
        if (version := roll_backs.get(version, version - 1)) < 0:
            return None
    return version


def losses(findings: Findings) -> list[str] | None:
    """In words. None if nothing is left to go on from."""
    contents = findings.contents
    if not findings.has_index or (not contents and not findings.is_current):
        return None
    words: list[str] = []
    if contents:
        if not (sound := last_sound_model(findings, contents)):
            return None
        words += _of_training(findings, contents, sound)
        words += _of_files(findings, contents)
    if history := [table for table in findings.damaged_tables if table != "journal"]:
        words.append(f"the damaged rows of the history ({', '.join(history)})")
    if findings.has_lost_invites:
        words.append("every invite, so that all devices need new ones")
    return words


def _of_training(findings: Findings, contents: Contents, sound: SoundModel) -> Iterator[str]:
    state = contents.last_state()
    waiting = [update for _, update in state.buffer]
    if sound.round < state.version:
        first, last = sound.round + 1, state.version
        rounds = f"round {last}" if first == last else f"rounds {first} to {last}"
        yield f"the training of {rounds}: the model goes back to that of round {sound.round}"
    else:
        waiting = [update for update in waiting if update.file in findings.lost_files]
    if waiting:
        names = listed(sorted({update.client for update in waiting}))
        yield f"{len(waiting)} update(s) in the open round {state.version + 1}, from {names}"
    if not findings.is_current:
        yield f"any update after round {state.version} that run.db has lost"


def _of_files(findings: Findings, contents: Contents) -> Iterator[str]:
    files, lost = contents.files, findings.lost_files
    if kept := [str(at) for at, name in files.kept.items() if name in lost]:
        yield f"the kept version(s) of round {', '.join(kept)}"
    sound = last_sound_model(findings, contents)
    if files.best in lost or (sound and round_of(files.best) > sound.round):
        yield f"the best model, which is of round {round_of(files.best)}"
