"""A run on disk: a snapshot, and the journal of facts since."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from pydantic import TypeAdapter

from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import LAYOUT, Array
from trisafed.server.integrity import Damaged, checksum
from trisafed.server.learning.global_model import GlobalModel
from trisafed.server.learning.stepping import framework_of
from trisafed.server.learning.uploads import check_stored, stored_pieces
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
from trisafed.server.storage.contents import FACT, STATE, Contents
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder, remove_others
from trisafed.server.storage.model_files import CONSTANT, ModelFiles, new_name, round_of
from trisafed.server.storage.versions import thinned

_SCORE = TypeAdapter(Score)

# A snapshot is due when any of these has piled up. They bound the folder, and the time to restart.
_SNAPSHOT_UPDATES = 32
_SNAPSHOT_BYTES = 2**28
_SNAPSHOT_FACTS = 2000
_SNAPSHOT_FLEET = 128


class Run:
    def __init__(self, folder: Folder, database: Database, model: GlobalModel) -> None:
        self.folder, self.database, self.model = folder, database, model
        self.state = State()
        self._folded: list[Update] = []  # in the model, but not yet in a snapshot
        self._folded_bytes = self._facts = self._snapshot_version = 0
        self._restored = False
        self._failure: Exception | None = None
        self.keep_versions = 0

    @classmethod
    def load(cls, folder: Folder, database: Database) -> Self:
        """Writes nothing. Beside a live server, a file can vanish: FileNotFoundError."""
        with database.transaction():
            database.check("meta", "journal", "scores")
            contents = Contents.read(folder, database)
        if contents is None:
            raise TrisaFedError(f"{folder.path} has no model yet: the server awaits its clients")

        def has_moved_on() -> bool:
            return bool(database.get("snapshot")["file"] != contents.files.snapshot)

        with _beside_a_server(database, has_moved_on):
            run = cls.replay(folder, database, contents)
        if any(not update.checksums for update in run._folded) and has_moved_on():
            raise FileNotFoundError("uploads may have been overwritten while they were read")
        return run

    @classmethod
    def replay(cls, folder: Folder, database: Database, contents: Contents) -> Self:
        files, layout, settings = contents.files, contents.layout, contents.settings
        tree = files.load(files.snapshot, framework_of(settings.optimizer))
        groups = files.load(CONSTANT) | tree["weights"]
        weights = [np.asarray(groups[str(index)]) for index in range(len(layout))]
        model = GlobalModel(layout, weights, settings)
        model.restore(tree)
        run = cls(folder, database, model)
        run.state = contents.first_state()
        run._snapshot_version = run.state.version
        for fact in contents.facts:
            run.absorb(fact)
            run.state.apply(fact)
        return run

    @property
    def files(self) -> ModelFiles:
        return ModelFiles.read(self.folder.models, self.database)

    def check_unread_files(self) -> None:
        """Those that loading has not read, and that the run cannot go on without."""
        with _beside_a_server(self.database, lambda: False):
            for _, update in self.state.buffer:
                with self._naming_updates():
                    check_stored(self.model.layout, update, self.folder.open_upload)
            if (files := self.files).best:
                files.check(files.best)

    def require_whole_model(self) -> None:
        """After a round has failed halfway, nothing of the model may be stored or served."""
        if self._failure:
            raise self._failure

    def store(self, facts: Sequence[Fact]) -> None:
        # No promise rests on a grant, so it need not wait for the disk. The first does: it tells a
        # restart that task ids have been given out.
        minor = all(isinstance(fact, Task | TaskDropped) for fact in facts)
        with self.database.transaction(durable=not minor or self.state.began is None):
            for fact in facts:
                record = FACT.dump_json(fact).decode()
                self.database.append_fact(record)
                if isinstance(fact, RoundClosed):
                    if fact.noise_key:
                        record = FACT.dump_json(replace(fact, noise_key="")).decode()
                    self.database.add_round(fact.round, record)
                    if fact.noise:
                        self.database.count_private_rounds(self.state.private_rounds + 1)
                    if fact.restores is not None:
                        self.disown_scores(after=fact.restores, up_to=fact.round - 1)
                elif isinstance(fact, Ended | Restarted):
                    ended = isinstance(fact, Ended)
                    self.database.set("ended", FACT.dump_python(fact) if ended else None)

    def absorb(self, fact: Fact) -> set[int]:
        """Bring the model in step with a stored fact, before the state. Returns changed groups."""
        self._facts += 1
        if not isinstance(fact, RoundClosed):
            return set()
        updates = [update for _, update in self.state.buffer]
        self._folded += updates
        self._folded_bytes += sum(update.bytes for update in updates)
        with self._failing_for_good():
            if fact.restores is not None:
                self._restored = True
                return self.model.restore(self._kept_state(fact.restores))
            with self._naming_updates():
                return self.model.step(fact, updates, self.folder.open_upload)

    @contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        """For carrying out a fact that is stored already. Only a restart can try it again."""
        try:
            yield
        except Exception as error:
            self._failure = error
            raise

    @contextmanager
    def _naming_updates(self) -> Iterator[None]:
        try:
            yield
        except Damaged as error:
            client = next(u.client for _, u in self.state.buffer if u.file == error.path.name)
            held = f"It held the update of '{client}' in round {self.state.version + 1}"
            raise Damaged(error.path, f"{error.fault}. {held}") from None

    def kept_rounds(self) -> list[int]:
        """The earlier rounds that a roll-back can go to."""
        return sorted({*self.files.kept, self._snapshot_version} - {self.state.version})

    def prepare_roll_back(self, round_number: int) -> None:
        self.snapshot(thinning=False)  # so that it can be undone
        self._kept_state(round_number)  # the journal is about to rely on it

    def _kept_state(self, round_number: int) -> Any:
        files = self.files
        if round_number not in files.kept:
            raise Damaged(files.folder, f"has no file of round {round_number}, to roll back to")
        return files.load(files.kept[round_number], self.model.framework)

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
        self.store_snapshot(self.files.saving(CONSTANT, constant), most_kept=0)

    def snapshot(self, thinning: bool = True) -> None:
        """With `thinning`, it may delete kept versions."""
        self.require_whole_model()
        self.folder.remove_spares()  # nothing has needed these since the last snapshot
        files = self.files
        files.remove_unlisted()  # such as a snapshot whose commit failed
        if thinning and not self._restored:  # or the journal needs a kept version
            files = self._make_room(files)
        self.store_snapshot(files, self.keep_versions if thinning else len(files.checksums))

    def store_snapshot(self, files: ModelFiles, most_kept: int) -> None:
        """Beside these files. What formats 1 and 2 stored gets its checksums here."""
        name, version = new_name("snapshot", self.state.version), self.state.version
        files = files.with_checksums().saving(name, self.model.state(), self.model.framework)
        files = replace(files, snapshot=name)
        kept = {at: file for at, file in files.kept.items() if at < version}
        files = files.only({CONSTANT, name, files.best, *map(kept.get, thinned(kept, most_kept))})
        self.state.buffer = [(task, self._with_checksums(u)) for task, u in self.state.buffer]
        with self.database.transaction():
            if self.database.get("snapshot") is None:
                self.database.set("layout", LAYOUT.dump_python(self.model.layout))
            self.database.set("snapshot", {"file": name, "state": STATE.dump_python(self.state)})
            files.store(self.database)
            self.database.count_private_rounds(self.state.private_rounds)
            self.database.clear_facts()
        self._snapshot_version, self._restored = version, False
        folded, self._folded, self._folded_bytes, self._facts = self._folded, [], 0, 0
        files.remove_unlisted()
        for update in folded:
            self.folder.retire_upload(update.file)

    def _with_checksums(self, update: Update) -> Update:
        if update.checksums:
            return update
        pieces = stored_pieces(self.model.layout, update, self.folder.open_upload)
        return replace(update, checksums=tuple(map(checksum, pieces)))

    def _make_room(self, files: ModelFiles) -> ModelFiles:
        """Kept versions give way before the disk gets too full for the run itself."""
        gone = []
        for name in files.kept.values():
            path = files.folder / name
            if not path.exists() or shutil.disk_usage(files.folder).free < 4 * path.stat().st_size:
                path.unlink(missing_ok=True)  # first, since a commit needs room too
                gone.append(name)
        if gone:
            files = files.without(gone)
            with self.database.transaction():
                files.store(self.database)
        return files

    def remove_unless_counted(self, update: Update) -> None:
        """For an upload that has just been offered to the open round."""
        counted = self.state.buffer and self.state.buffer[-1][1].file == update.file
        if not (counted or self.database.is_in_doubt):
            self.folder.remove_upload(update.file)

    def upload_names(self) -> set[str]:
        return {update.file for update in (*self._folded, *(u for _, u in self.state.buffer))}

    def remove_leftovers(self) -> None:
        """Delete what a crash cut short. Only while no upload is arriving."""
        remove_others(self.folder.uploads, self.upload_names())
        self.files.remove_unlisted()
        self.folder.remove_spares()

    def store_score(self, score: Score, best_weights: Sequence[Array] | None) -> None:
        files = None
        if best_weights is not None:
            files, weights = self.files, self._select(best_weights, constant=False)
            files.remove_unlisted()
            files = files.without({files.best}).saving(new_name("best", score.round), weights)
        with self.database.transaction(durable=files is not None):
            self.database.add_score(score.source, score.round, _SCORE.dump_json(score).decode())
            if files:
                self.database.set("best", _SCORE.dump_python(score))
                files.store(self.database)
        if files:
            files.remove_unlisted()

    def best_score(self) -> Score | None:
        stored = self.database.get("best")
        return None if stored is None else _SCORE.validate_python(stored)

    def scores_since(self, best: Score, source: str) -> list[Score]:
        """Those that have not beaten it. A roll-back starts them afresh."""
        after = max(best.round, self.database.get("undone") or 0)
        return list(map(_SCORE.validate_python, self.database.scores(source, after=after)))

    def disown_scores(self, after: int, up_to: int) -> None:
        """A best model that outlasts every roll-back is an ancestor of all later ones."""
        self.database.set("undone", up_to)
        if (best := self.best_score()) and best.round > after:
            files = self.files
            files.without({files.best}).store(self.database)
            self.database.set("best", None)

    def best_weights(self, score: Score) -> list[Array]:
        """Beside a live server, a better one can take its place: FileNotFoundError."""
        files = self.files
        if round_of(files.best) != score.round:
            raise FileNotFoundError(f"round {score.round} is no longer the best")
        with (
            self._failing_for_good(),
            _beside_a_server(self.database, lambda: self.files.best != files.best),
        ):
            groups = files.load(files.best)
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


@contextmanager
def _beside_a_server(database: Database, has_moved_on: Callable[[], bool]) -> Iterator[None]:
    """A file that run.db has stopped listing in the meantime is no sign of damage."""
    try:
        yield
    except Damaged as error:
        if has_moved_on():
            raise FileNotFoundError(f"{error.path} was replaced while it was read") from None
        if doubt := database.doubt():
            raise Damaged(error.path, f"{error.fault}. {doubt.path} {doubt.fault}") from None
        raise
