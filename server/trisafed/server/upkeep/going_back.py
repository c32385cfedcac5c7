"""Making a staged run go on from an earlier model, as a roll-back does."""

from dataclasses import replace

from trisafed.server.rules.facts import Fact, Restarted, RoundClosed
from trisafed.server.rules.privacy import federation_for
from trisafed.server.storage.contents import Contents
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder
from trisafed.server.storage.run import Run
from trisafed.server.upkeep.losses import SoundModel


def go_on_from(
    folder: Folder,
    database: Database,
    contents: Contents,
    sound: SoundModel,
    lost: set[str],
    private_rounds: int,
) -> None:
    """The rules' state is that of the whole journal, so rounds and the privacy spent count on."""
    run = Run.replay(folder, database, sound.contents)
    run.state = state = contents.last_state()
    with database.transaction():
        database.forget_rounds(after=state.version)  # whose journal is lost
        if (best := run.best_score()) and (best.round > state.version or run.files.best in lost):
            database.set("best", None)
            best, lost = None, lost | {run.files.best}
        if state.ended and state.ended.deliver_best and not best:
            reason = "it ended with its best model, which was lost, so the last one is delivered"
            state.ended = replace(state.ended, reason=reason, deliver_best=False)
        database.set("ended", state.ended and vars(state.ended))
    facts: list[Fact] = []
    # A new round also puts the right ε into the history, where `status` reads it.
    if sound.round < state.version or private_rounds > state.private_rounds:
        state.private_rounds = max(state.private_rounds, private_rounds)
        rules = federation_for(contents.settings, state, contents.layout)
        *dropped, closed = rules.roll_back(sound.round, state.clock)
        assert isinstance(closed, RoundClosed)
        closed = replace(closed, bytes_up=state.bytes_up, bytes_down=state.bytes_down)
        facts = [Restarted(state.clock), *dropped, closed]
        if state.ended and state.ended.deliver_best and best and best.round <= sound.round:
            facts.append(state.ended)  # its result is whole
    run.store(facts)
    for fact in facts:
        state.apply(fact)
    for task, update in state.buffer:
        state.members[task.client].discarded += update.file in lost
    state.buffer = [(task, update) for task, update in state.buffer if update.file not in lost]
    files = run.files.without(lost)
    run.store_snapshot(files, most_kept=len(files.checksums))
    run.remove_leftovers()
