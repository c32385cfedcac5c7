"""Named tensors in a safetensors file."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import replacing


def save_model_file(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    """No two of the tensors may share memory."""
    with replacing(path) as draft:
        try:
            save_file(dict(tensors), draft, {"format": "pt", **metadata})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


def load_model_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            # Copies, since the file is mapped into memory and may be replaced.
            names = file.keys()
            return {name: file.get_tensor(name).clone() for name in names}, file.metadata() or {}
    except SafetensorError as error:
        raise TrisaFedError(f"{path} is damaged, or is not a safetensors file: {error}") from error
