"""A run on disk: a snapshot, and the journal of facts since."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, TypeAdapter

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import sync
from trisafed.common.layout import LAYOUT, Array, Layout
from trisafed.server.learning.global_model import GlobalModel
from trisafed.server.learning.stepping import framework_of
from trisafed.server.rules.facts import (
    Ended,
    Fact,
    Restarted,
    RoundClosed,
    Task,
    TaskDropped,
    Update,
)
from trisafed.server.rules.scores import Score
from trisafed.server.rules.state import State
from trisafed.server.storage import versions
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder, remove_others
from trisafed.server.storage.migration import upgraded_record, upgraded_state
from trisafed.server.storage.snapshots import load_tree, save_tree
from trisafed.server.storage.stored_settings import stored_settings

_FACT: TypeAdapter[Fact] = TypeAdapter(Annotated[Fact, Field(discriminator="kind")])
_STATE = TypeAdapter(State)
_SCORE = TypeAdapter(Score)

# A snapshot is due when any of these has piled up. They bound the folder, and the time to restart.
_SNAPSHOT_UPDATES = 32
_SNAPSHOT_BYTES = 2**28
_SNAPSHOT_FACTS = 2000
_SNAPSHOT_FLEET = 128


def stored_layout(database: Database) -> Layout | None:
    stored = database.get("layout")
    return None if stored is None else LAYOUT.validate_python(stored)


class Run:
    def __init__(self, folder: Folder, database: Database, model: GlobalModel) -> None:
        self.folder, self.database, self.model = folder, database, model
        self.state = State()
        self._folded: list[Update] = []  # in the model, but not yet in a snapshot
        self._folded_bytes = self._facts = self._snapshot_version = 0
        self._restored = False
        self.keep_versions = 0

    @classmethod
    def load(cls, folder: Folder, database: Database) -> Self:
        """Writes nothing. Beside a live server, a file can vanish: FileNotFoundError."""
        with database.transaction():
            settings = stored_settings(database)
            layout, snapshot = stored_layout(database), database.get("snapshot")
            facts = database.facts()
        if layout is None:
            raise TrisaFedError(f"{folder.path} has no model yet: the server awaits its clients")
        tree = load_tree(folder.models / snapshot["file"], framework_of(settings.optimizer))
        groups = load_tree(folder.models / "constant.safetensors") | tree["weights"]
        weights = [np.asarray(groups[str(index)]) for index in range(len(layout))]
        model = GlobalModel(layout, weights, settings)
        model.restore(tree)
        run = cls(folder, database, model)
        run.state = _STATE.validate_python(upgraded_state(snapshot["state"]))
        run._snapshot_version = run.state.version
        for fact in map(_FACT.validate_python, map(upgraded_record, facts)):
            run.absorb(fact)
            run.state.apply(fact)
        if run._folded and database.get("snapshot")["file"] != snapshot["file"]:
            raise FileNotFoundError("uploads may have been overwritten while they were read")
        return run

    def store(self, facts: Sequence[Fact]) -> None:
        # No promise rests on a grant, so it need not wait for the disk. The first does: it tells a
        # restart that task ids have been given out.
        minor = all(isinstance(fact, Task | TaskDropped) for fact in facts)
        with self.database.transaction(durable=not minor or self.state.began is None):
            for fact in facts:
                record = _FACT.dump_json(fact).decode()
                self.database.append_fact(record)
                if isinstance(fact, RoundClosed):
                    if fact.noise_key:
                        record = _FACT.dump_json(replace(fact, noise_key="")).decode()
                    self.database.add_round(fact.round, record)
                    if fact.restores is not None:
                        self._disown_scores(after=fact.restores, up_to=fact.round - 1)
                elif isinstance(fact, Ended | Restarted):
                    ended = isinstance(fact, Ended)
                    self.database.set("ended", _FACT.dump_python(fact) if ended else None)

    def absorb(self, fact: Fact) -> set[int]:
        """Bring the model in step with a stored fact, before the state. Returns changed groups."""
        self._facts += 1
        if not isinstance(fact, RoundClosed):
            return set()
        updates = [update for _, update in self.state.buffer]
        self._folded += updates
        self._folded_bytes += sum(update.bytes for update in updates)
        if fact.restores is not None:
            self._restored = True
            return self.model.restore(self.kept_state(fact.restores))
        return self.model.step(fact, updates, self.folder.open_upload)

    def kept_rounds(self) -> list[int]:
        """The earlier rounds that a roll-back can go to."""
        rounds = {*versions.kept_versions(self.folder.models), self._snapshot_version}
        return sorted(rounds - {self.state.version})

    def prepare_roll_back(self, round_number: int) -> None:
        self.snapshot(thinning=False)  # so that it can be undone
        # The journal is about to rely on this file, so it has to be sound and on the disk.
        self.kept_state(round_number)
        sync(self.folder.models)

    def kept_state(self, round_number: int) -> Any:
        return load_tree(
            self.folder.models / f"kept-{round_number}.safetensors", self.model.framework
        )

    def needs_snapshot(self) -> bool:
        # A snapshot lists every client, so a large fleet's come less often.
        fleet = max(1, len(self.state.members) // _SNAPSHOT_FLEET)
        return (
            self._restored
            or self.state.version >= max(1, 2 * self._snapshot_version)  # early versions to keep
            or len(self._folded) >= _SNAPSHOT_UPDATES * fleet
            or self._folded_bytes >= _SNAPSHOT_BYTES
            or self._facts >= _SNAPSHOT_FACTS * fleet
        )

    def store_first_snapshot(self) -> None:
        constant = self._select(self.model.weights, constant=True)
        save_tree(self.folder.models / "constant.safetensors", constant)
        self.snapshot()

    def snapshot(self, thinning: bool = True) -> None:
        """With `thinning`, it may delete kept versions."""
        name, models = (
            f"snapshot-{self.state.version}-{secrets.token_hex(4)}.safetensors",
            self.folder.models,
        )
        self.folder.remove_spares()  # nothing has needed these since the last snapshot
        previous = self.database.get("snapshot")
        current = previous["file"] if previous else ""
        versions.keep_older_snapshots(models, current, self._snapshot_version)
        if thinning and not self._restored:  # or the journal needs a kept version
            versions.make_room(models)
        save_tree(models / name, self.model.state(), self.model.framework)
        with self.database.transaction():
            if previous is None:
                self.database.set("layout", LAYOUT.dump_python(self.model.layout))
            self.database.set("snapshot", {"file": name, "state": _STATE.dump_python(self.state)})
            self.database.clear_facts()
        self._snapshot_version, self._restored = self.state.version, False
        versions.keep_older_snapshots(models, name, self.state.version)
        if thinning:
            versions.thin_out(models, self.keep_versions)
        folded, self._folded, self._folded_bytes, self._facts = self._folded, [], 0, 0
        for update in folded:
            self.folder.retire_upload(update.file)

    def remove_unless_counted(self, update: Update) -> None:
        """For an upload that has just been offered to the open round."""
        counted = self.state.buffer and self.state.buffer[-1][1].file == update.file
        if not (counted or self.database.is_in_doubt):
            self.folder.remove_upload(update.file)

    def remove_leftovers(self) -> None:
        """Delete what a crash cut short. Only while no upload is arriving."""
        needed = [*self._folded, *(update for _, update in self.state.buffer)]
        remove_others(self.folder.uploads, "*", {update.file for update in needed})
        remove_others(self.folder.models, ".*", ())
        self.folder.remove_spares()

    def store_score(self, score: Score, best_weights: Sequence[Array] | None) -> None:
        name = f"best-{score.round}.safetensors"
        if best_weights is not None:
            save_tree(self.folder.models / name, self._select(best_weights, constant=False))
        with self.database.transaction(durable=best_weights is not None):
            self.database.add_score(score.source, score.round, _SCORE.dump_json(score).decode())
            if best_weights is not None:
                self.database.set("best", _SCORE.dump_python(score))
        if best_weights is not None:
            remove_others(self.folder.models, "best-*", {name})

    def best_score(self) -> Score | None:
        stored = self.database.get("best")
        return None if stored is None else _SCORE.validate_python(stored)

    def scores_since(self, best: Score, source: str) -> list[Score]:
        """Those that have not beaten it. A roll-back starts them afresh."""
        after = max(best.round, self.database.get("undone") or 0)
        return list(map(_SCORE.validate_python, self.database.scores(source, after=after)))

    def _disown_scores(self, after: int, up_to: int) -> None:
        """A best model that outlasts every roll-back is an ancestor of all later ones."""
        self.database.set("undone", up_to)
        if (best := self.best_score()) and best.round > after:
            self.database.set("best", None)

    def best_weights(self, score: Score) -> list[Array]:
        groups = load_tree(self.folder.models / f"best-{score.round}.safetensors")
        return [
            array if group.role.is_constant else groups[str(index)]
            for index, (group, array) in enumerate(
                zip(self.model.layout, self.model.weights, strict=True)
            )
        ]

    def _select(self, weights: Sequence[Array], constant: bool) -> dict[int, Any]:
        layout = self.model.layout
        return {
            i: array for i, array in enumerate(weights) if layout[i].role.is_constant == constant
        }
