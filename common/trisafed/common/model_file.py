"""Named tensors or arrays in a safetensors file. Arrays need no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeAlias

from safetensors import SafetensorError, safe_open

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import replacing

Framework: TypeAlias = Literal["torch", "numpy"]


def save_model_file(
    path: Path,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str],
    framework: Framework = "torch",
) -> None:
    """No two of the tensors may share memory."""
    with saving_model_file(path, tensors, metadata, framework):
        pass


@contextmanager
def saving_model_file(
    path: Path, tensors: Mapping[str, Any], metadata: Mapping[str, str], framework: Framework
) -> Iterator[Path]:
    """Yields the written file, which is then synced and takes `path`'s place."""
    save_file = import_module(f"safetensors.{framework}").save_file
    with replacing(path) as draft:
        try:
            save_file(dict(tensors), draft, {"format": "pt", **metadata})
        except KeyError as error:
            raise TrisaFedError(f"cannot write {path}: safetensors has no {error}") from error
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        yield draft


def load_model_file(
    path: Path, framework: Framework = "torch"
) -> tuple[dict[str, Any], dict[str, str]]:
    with _opened(path, framework) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if framework == "torch":  # these are views of the file, which may be replaced
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        return tensors, file.metadata() or {}


def check_model_file(path: Path) -> None:
    """That its header is sound, and that it is as long as the header says."""
    with _opened(path, "numpy"):
        pass


@contextmanager
def _opened(path: Path, framework: Framework) -> Iterator[Any]:
    path.open("rb").close()  # safetensors calls any file that it cannot open missing
    try:
        with safe_open(path, framework) as file:
            yield file
    except SafetensorError as error:
        raise TrisaFedError(f"{path} is damaged, or is not a safetensors file: {error}") from error
