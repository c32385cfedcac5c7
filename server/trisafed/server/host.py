"""A state folder being served: opens or founds its run, and keeps it moving."""

import logging
import shutil
import time
from collections.abc import Callable, Sequence

from trisafed.common.data.schema import Schema, SiteSummary, agree
from trisafed.common.errors import Busy, Refused, TrisaFedError
from trisafed.common.layout import TensorSpec, first_difference, specs_of
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.protocol import layout_to_proto
from trisafed.common.settings import Settings
from trisafed.server.coordinator import Coordinator
from trisafed.server.learning.global_model import GlobalModel
from trisafed.server.network.entry import check_entry, gives_invites
from trisafed.server.origins.origin import Origin, require_same_model
from trisafed.server.parts import require_known_parts
from trisafed.server.reporting.bulletin import Bulletin
from trisafed.server.reporting.narration import describe_layout
from trisafed.server.rules.agreement import Agreement
from trisafed.server.rules.privacy import check_budget
from trisafed.server.steering import Orders, Verb
from trisafed.server.storage.contents import stored_layout
from trisafed.server.storage.database import DISK_ERRORS, Database
from trisafed.server.storage.folder import Folder
from trisafed.server.storage.run import Run
from trisafed.server.storage.stored_settings import changed_defaults, store_settings

log = logging.getLogger("trisafed")

_LONGEST_SLEEP = 0.5
_LEAST_ROOM = 2**20  # for the journal
_PRIVATE_SCHEMA = (
    "a private run cannot take its classes and columns from the sites' data; give the server a few"
    " public examples with --eval-data"
)


class Host:
    """After construction, its methods run on the worker's thread."""

    def __init__(
        self,
        settings: Settings,
        folder: Folder,
        database: Database,
        origin: Origin,
        wake: Callable[[], None],
    ) -> None:
        """It writes only once all is found sound, so a refused start changes nothing."""
        self._folder, self._database = folder, database
        self._origin, self._wake = origin, wake
        self.coordinator: Coordinator | None = None
        self._bulletin = Bulletin(database)
        self._agreement: Agreement | None = None
        self.is_stopping = False
        self._disk_error = ""
        self._room_needed = _LEAST_ROOM
        self._settings = settings
        with database.transaction():
            database.check()
        if folder.backup_sign.exists():
            raise TrisaFedError(
                f"{folder.path} is a backup of a private run, and lacks the privacy spent since;"
                " put it into a state folder with `trisafed restore`"
            )
        new_defaults = changed_defaults(database, settings)
        self._orders = Orders(folder)
        require_known_parts(settings)
        check_budget(settings.privacy)
        if schema := database.get("schema"):
            origin.schema = Schema.model_validate(schema)
        elif settings.privacy.epsilon:
            self._fix_schema_alone()
        else:
            self._agreement = Agreement(settings, origin.summary())
        layout = stored_layout(database)
        offered = origin.specs(specs_of(layout or ()))
        if layout and offered:
            difference = first_difference(specs_of(layout), offered, "that run", "this model")
            if difference:
                raise TrisaFedError(f"{folder.path} holds a run of another model: {difference}")
        has_invites = gives_invites(database)
        if not settings.server.insecure:
            check_entry(folder.path, has_invites)
        if run := Run.load(folder, database) if layout else None:
            run.check_unread_files()

        database.open_for_writing()
        database.migrate()
        self._run_id = database.run_id()
        if new_defaults:
            log.info("this run goes on with today's defaults: %s", "; ".join(new_defaults))
        if run and (new_defaults or run.files.lacks_checksums):
            self._bring_up_to_date(run)
            run = None  # its model learns by the settings of its journal
        with database.transaction():
            database.set("run", self._run_id)
            database.set("invites", has_invites)
            store_settings(database, settings)
            if origin.schema:
                database.set("schema", origin.schema.model_dump(mode="json"))
        if layout:
            self._resume(run or Run.load(folder, database))
        elif offered:
            self._found(offered)
        elif not (origin.awaits_schema or origin.has_weights_only):
            raise TrisaFedError("a new run needs a model: --model pkg.mod:build")

    def note_invites(self) -> None:
        """From now on, a missing access.db is a loss."""
        with self._database.transaction():
            self._database.set("invites", True)

    def can_store(self) -> bool:
        """Whether the disk works, and has room for an update. Any thread may ask."""
        try:
            room = shutil.disk_usage(self._folder.path).free
        except OSError:
            return False
        return room >= self._room_needed and not self._disk_error

    def welcome(self, name: str, specs: Sequence[TensorSpec]) -> tuple[Coordinator, pb.Welcome]:
        if self.coordinator is None and self._origin.has_weights_only:
            require_same_model(self._origin.specs(specs), specs)
            self._found(specs)
        if self.coordinator is None:
            raise Busy("the server builds its model once sites have described their data")
        layout = self.coordinator.run.model.layout
        require_same_model(specs_of(layout), specs)
        return self.coordinator, pb.Welcome(
            run=self._run_id,
            name=name,
            groups=layout_to_proto(layout),
            sre_form=self._settings.selection.sre,
            private=bool(self._settings.privacy.epsilon),
        )

    def describe(self, name: str, summary: SiteSummary) -> Schema:
        if self._agreement:
            self._agreement.add(name, summary, time.monotonic())
            self._settle_schema()
        elif self._origin.schema is None:
            raise Refused(_PRIVATE_SCHEMA)
        if self._origin.schema is None:
            raise Busy(f"the server is waiting for {self._awaiting()}")
        return self._origin.schema

    def stop(self) -> None:
        """Any thread may call it."""
        self.is_stopping = True
        self._wake()

    def tick(self) -> float | None:
        self._require_sound_disk()
        coordinator, wait = self.coordinator, _LONGEST_SLEEP
        try:
            self._orders.obey(self._steer)
            self._require_sound_disk()
            if coordinator:
                wait = min(wait, coordinator.advance())
            self._bulletin.update(coordinator, self._awaiting)
            self._disk_error = ""
        except DISK_ERRORS as error:
            self._require_sound_disk()
            if self._disk_error != str(error):
                log.error("cannot write to %s, and will keep trying: %s", self._folder.path, error)
            self._disk_error = str(error)
        done = coordinator and coordinator.is_done() and not self._settings.server.keep_serving
        if self.is_stopping or done:
            self._store_last()
            return None
        return wait

    def _steer(self, verb: Verb, round_number: int | None) -> str:
        if self.coordinator is None:
            raise TrisaFedError(f"the run has not begun: it is waiting for {self._awaiting()}")
        try:
            return self.coordinator.steer(verb, round_number)
        except DISK_ERRORS as error:
            later = "; the run will stop once there is room" if verb == "stop" else ""
            raise TrisaFedError(f"cannot write to {self._folder.path}: {error}{later}") from error

    def _fix_schema_alone(self) -> None:
        if summary := self._origin.summary():
            data = self._settings.data
            self._origin.schema = agree({"the evaluation data": summary}, data.classes, data.task)
        elif self._origin.awaits_schema:
            raise TrisaFedError(_PRIVATE_SCHEMA)

    def _require_sound_disk(self) -> None:
        if self.coordinator:
            self.coordinator.run.require_whole_model()
        if self._database.is_in_doubt:
            raise TrisaFedError(
                f"the disk failed to sync {self._folder.path / 'run.db'}; check it, then start the"
                " server again to resume"
            )

    def _store_last(self) -> None:
        try:
            if self.coordinator:
                self.coordinator.run.snapshot()
                self._folder.remove_spares()
            self._bulletin.publish(self.coordinator, "")
        except DISK_ERRORS as error:
            log.warning("no last snapshot, but the journal holds every update: %s", error)

    def close(self) -> None:
        """Once the worker has ended, for whatever reason."""
        if self.coordinator:
            self.coordinator.scoring.close()

    def _other_clients(self) -> set[str]:
        return set(self.coordinator.rules.present) if self.coordinator else set()

    def _awaiting(self) -> str:
        if self._agreement and (self._agreement.names or self._origin.awaits_schema):
            return self._agreement.awaiting(self._other_clients(), time.monotonic()) or "sites"
        if self.coordinator is None:
            return "a first client, to say which tensors are parameters"
        if self.coordinator.run.state.ended:
            return "clients to fetch the final model"
        return self.coordinator.rules.awaiting()

    def _settle_schema(self) -> None:
        assert self._agreement
        if self._agreement.awaiting(self._other_clients(), time.monotonic()):
            return
        schema, origin = self._agreement.schema(), self._origin
        builds_now = origin.awaits_schema
        origin.schema = schema
        try:
            specs = origin.specs(()) if builds_now else []
            with self._database.transaction():
                self._database.set("schema", schema.model_dump(mode="json"))
            if specs:
                self._found(specs)
        except Exception:
            origin.schema = None
            raise
        self._agreement = None
        classes = f" with classes {', '.join(schema.classes[:20])}" if schema.classes else ""
        log.info("the sites agree on %s%s", schema.task, classes)

    def _found(self, specs: Sequence[TensorSpec]) -> None:
        model = GlobalModel(*self._origin.lay_out(specs), self._settings)
        run = Run(self._folder, self._database, model)
        self._coordinate(run)  # first, so that a wrong setting leaves no run behind
        try:
            run.store_first_snapshot()
        except DISK_ERRORS:
            self.coordinator = None
            raise

    def _bring_up_to_date(self, run: Run) -> None:
        """Formats 1 and 2 cannot tell what a crash left over from what their journal has lost."""
        needed = run.upload_names()
        sealed = (path for path in self._folder.uploads.iterdir() if path.suffix != ".part")
        strays = [path for path in sealed if path.name not in needed]
        if strays and run.files.lacks_checksums:
            aside = self._folder.new_place_aside()
            for path in strays:
                path.replace(aside / path.name)
            log.warning("run.db knows nothing of %d upload(s), now in %s", len(strays), aside)
        run.snapshot(thinning=False)

    def _resume(self, run: Run) -> None:
        run.remove_leftovers()
        log.info("resuming %s after round %d", self._folder.path, run.state.version)
        self._coordinate(run)

    def _coordinate(self, run: Run) -> None:
        _ = run.model.optimizer  # one that cannot work must fail now
        evaluator = self._origin.into_evaluator()
        self.coordinator = Coordinator(run, self._settings, evaluator, self._wake)
        arrays = zip(run.model.layout, run.model.weights, strict=True)
        largest_update = sum(array.nbytes for group, array in arrays if not group.role.is_constant)
        self._room_needed = _LEAST_ROOM + largest_update
        for line in describe_layout(run.model.layout).splitlines():
            log.info(line)
