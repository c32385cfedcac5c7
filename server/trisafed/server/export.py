"""The model to deploy, as a safetensors file that `load_state_dict` takes."""

import json
from contextlib import closing
from pathlib import Path
from typing import Literal

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import check_writable
from trisafed.common.model_file import save_model_file
from trisafed.common.tensors import to_state_dict
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder
from trisafed.server.storage.run import Run

Which = Literal["final", "last", "best"]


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
            raise TrisaFedError(
                f"{folder.path} holds no best model: none has been scored since the run began,"
                " or since a roll-back undid the best"
            )
        round_number, weights = best.round, run.best_weights(best)
    metadata = {"round": str(round_number)}
    if schema := database.get("schema"):
        metadata["schema"] = json.dumps(schema)
    save_model_file(out, to_state_dict(run.model.layout, weights), metadata)
    return round_number
