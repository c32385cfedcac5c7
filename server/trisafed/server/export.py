"""The model to deploy, as a safetensors file that `load_state_dict` takes."""

import json
import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter
from tenacity import retry, retry_if_exception_type, stop_after_attempt

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import check_writable
from trisafed.common.layout import Array, Layout, Role
from trisafed.common.model_file import save_model_file
from trisafed.common.tensors import to_state_dict
from trisafed.common.text import listed
from trisafed.server.rules.scoreboard import Scoreboard
from trisafed.server.rules.scores import Score
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder
from trisafed.server.storage.run import Run
from trisafed.server.storage.stored_settings import stored_settings

log = logging.getLogger("trisafed")

Which = Literal["final", "last", "best"]


def describe_missing_layers(path: Path, names: Sequence[str]) -> str:
    return (
        f"{path} is not a whole model: it lacks {listed(names)}, which each site keeps to itself"
        " under layers.local. A site gets its own model with `trisafed client --save FILE`, or"
        " saves `model` after its loop over tasks"
    )


def export(state: Path | str, out: Path | str, which: Which = "final") -> int:
    """Returns the model's round.

    "final" is what clients end with: the last model, or the best if a score stopped the run.
    """
    state, out = Path(state), Path(out)
    check_writable(out)
    target, folder = out.resolve(), state.resolve()
    if target.is_relative_to(folder) and (target.parent, target.suffix) != (folder, ".safetensors"):
        raise TrisaFedError(f"{out} could overwrite the run itself; choose a file outside {state}")
    with closing(Database(state, read_only=True)) as database:
        return _export(Folder(state), database, out, which)


# A live server deletes old files as it writes new ones.
@retry(retry=retry_if_exception_type(FileNotFoundError), stop=stop_after_attempt(20), reraise=True)
def _export(folder: Folder, database: Database, out: Path, which: Which) -> int:
    run = Run.load(folder, database)
    round_number, weights = run.state.version, run.model.deployed
    if which == "best" or (which == "final" and run.state.ended and run.state.ended.deliver_best):
        if (best := run.best_score()) is None:
            raise TrisaFedError(f"{folder.path} holds no best model: {_why_no_best(run)}")
        round_number, weights = best.round, run.best_weights(best)
    metadata = {"round": str(round_number)}
    if schema := database.get("schema"):
        metadata["schema"] = json.dumps(schema)
    save_global_model(out, run.model.layout, weights, metadata)
    return round_number


def _why_no_best(run: Run) -> str:
    for source in ("server", "clients"):
        if latest := run.database.score(source, run.state.version):
            board = Scoreboard(stored_settings(run.database), source)
            if question := board.question_about(TypeAdapter(Score).validate_python(latest)):
                return question
    return "none has been scored since the run began, or since a roll-back undid the best"


def save_global_model(
    out: Path, layout: Layout, weights: Sequence[Array], metadata: dict[str, str]
) -> None:
    """Local layers are left out: they never left the sites, and would pass for trained ones."""
    groups = (group for group in layout if group.role is Role.LOCAL)
    local = [name for group in groups for slot in group.slots for name in slot.tensor.names]
    state = to_state_dict(layout, weights)
    for name in local:
        del state[name]
    save_model_file(out, state, metadata | ({"local": json.dumps(local)} if local else {}))
    if local:
        log.warning(describe_missing_layers(out, local))
