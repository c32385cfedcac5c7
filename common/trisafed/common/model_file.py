"""Named tensors or arrays in a safetensors file. Arrays need no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, TypeAlias

from safetensors import SafetensorError, safe_open
from xxhash import xxh3_64

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import replacing

Framework: TypeAlias = Literal["torch", "numpy"]

_CHECKSUM, _DIGITS = "trisafed_xxh3", 16


def save_model_file(
    path: Path,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str],
    framework: Framework = "torch",
) -> None:
    """With a checksum of the file in its own metadata. No two of the tensors may share memory."""
    blank = {_CHECKSUM: "0" * _DIGITS}
    with saving_model_file(path, tensors, {**metadata, **blank}, framework) as draft:
        place, checksum = _checksum(draft)
        with draft.open("r+b") as file:
            file.seek(place)
            file.write(checksum.encode())


def _checksum(path: Path) -> tuple[int, str]:
    """Where the file's checksum stands, and what it is of all other bytes."""
    key, digest = f'"{_CHECKSUM}":"'.encode(), xxh3_64()
    with path.open("rb") as file:
        size = file.read(8)
        header = size + file.read(int.from_bytes(size, "little"))
        place = header.find(key) + len(key)
        digest.update(header[:place] + header[place + _DIGITS :])
        while piece := file.read(2**22):
            digest.update(piece)
    return place, digest.hexdigest()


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
        metadata = file.metadata() or {}
    if (stored := metadata.pop(_CHECKSUM, None)) and stored != _checksum(path)[1]:
        raise TrisaFedError(f"{path} is damaged, or was edited: it fails its checksum")
    return tensors, metadata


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
