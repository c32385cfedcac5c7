"""What a device keeps on its own disk between restarts."""

import hashlib
import itertools
import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from torch import Tensor

from trisafed.client.statistics import Census
from trisafed.common.errors import TrisaFedError
from trisafed.common.files import write_private
from trisafed.common.invite import Invite
from trisafed.common.model_file import load_model_file, save_model_file
from trisafed.common.proto import federation_pb2 as pb

log = logging.getLogger("trisafed")

_CENSUS = TypeAdapter(Census)


def default_folder() -> Path:
    return platformdirs.user_state_path("trisafed")


def _subfolder(root: Path, kind: str, key: str) -> Path:
    return root / kind / hashlib.sha256(key.encode()).hexdigest()[:24]


def claim_device_secret(root: Path, invite_secret: str) -> tuple[str, FileLock]:
    """This device's identity under a fleet invite, held for as long as the lock is.

    Processes that share the folder, such as the replicas of a container, each take the first
    identity that is free, so restarts use up no more seats.
    """
    folder = _subfolder(root, "devices", invite_secret)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for number in itertools.count(1):
            lock = FileLock(folder / f"{number}.lock", thread_local=False)
            try:
                lock.acquire(timeout=0)
            except Timeout:
                continue
            path = folder / f"{number}.secret"
            if not path.exists():
                write_private(path, secrets.token_urlsafe(32))
            break
        return path.read_text(encoding="utf-8"), lock
    except OSError as error:
        raise TrisaFedError(f"a fleet invite needs a state folder to write to: {error}") from error


class Acquaintance:
    """Whether an invite has ever led this device to its server, in this process or an earlier."""

    def __init__(self, root: Path, invite: Invite | None) -> None:
        self._mark = _subfolder(root, "servers", invite.model_dump_json()) if invite else None
        self.has_met = False
        with suppress(OSError):
            self.has_met = bool(self._mark and self._mark.exists())

    def note_meeting(self) -> None:
        if self._mark and not self.has_met:
            with suppress(OSError):
                self._mark.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.has_met = True


class Memory:
    """One client's memory of one run. Training can go on, so a failed write only warns."""

    def __init__(self, root: Path, run: str, name: str) -> None:
        self._folder = _subfolder(root, "runs", f"{run} {name}")
        self._census = self._folder / "trained-on.json"
        self._layers = self._folder / "local-layers.safetensors"
        self._warned = False
        self.trained_on: Census | None = None
        with self._best_effort():
            if self._census.exists():
                self.trained_on = _CENSUS.validate_json(self._census.read_bytes())
            for draft in self._folder.glob(".*"):  # left by a process that was killed as it wrote
                draft.unlink()

    def local_layers(self, scored_round: int | None = None) -> dict[str, Tensor]:
        """They exist nowhere else, so a file that cannot be read must not be written over."""
        path, is_there = self._layers if scored_round is None else self._scored(scored_round), False
        with self._best_effort():
            is_there = path.exists()
        try:
            return load_model_file(path)[0] if is_there else {}
        except (OSError, TrisaFedError) as error:
            raise TrisaFedError(
                f"cannot read this client's local layers: {error}. Put a copy of that file back, or"
                " delete it to train them afresh"
            ) from error

    def remember(self, census: Census, local_layers: dict[str, Tensor]) -> None:
        changed, self.trained_on = census != self.trained_on, census
        with self._best_effort():
            if changed or local_layers:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if changed:
                write_private(self._census, _CENSUS.dump_json(census).decode())
            if local_layers:
                save_model_file(self._layers, local_layers, {})

    def keep_scored(self, request: pb.Evaluate, local_layers: dict[str, Tensor]) -> None:
        if not local_layers:
            return
        with self._best_effort():
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            save_model_file(self._scored(request.round), local_layers, {})
            wanted = {self._scored(request.round), self._scored(request.best_round)}
            for path in set(self._folder.glob("scored-*")) - wanted:
                path.unlink()

    def _scored(self, round_number: int) -> Path:
        return self._folder / f"scored-{round_number}.safetensors"

    @contextmanager
    def _best_effort(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TrisaFedError) as error:
            if not self._warned:
                log.warning(
                    "cannot use %s, so a restart will start afresh: %s", self._folder, error
                )
            self._warned = True
