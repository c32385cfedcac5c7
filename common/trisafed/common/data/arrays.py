"""Data that is already numbers: IDX folders, .npz files and the user's own datasets."""

import gzip
import math
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from trisafed.common import plugins
from trisafed.common.data.base import MAX_GIB, Source, Split, class_indices, warn_once
from trisafed.common.data.disclosure import describe_labels
from trisafed.common.data.examples import Examples, as_floats, no_examples
from trisafed.common.data.files import PART_NAMES, Stamp, is_hidden, stamp
from trisafed.common.data.schema import MAX_SIDE, Column, Schema, SiteSummary
from trisafed.common.errors import TrisaFedError

INPUT_NAMES = ("x", "inputs", "images", "features", "data", "arr_0")
TARGET_NAMES = ("y", "targets", "target", "labels", "label", "arr_1")
UNREADABLE = (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error, MemoryError)

Arrays = tuple[NDArray[Any], NDArray[Any]]


class ArraySource(Source):
    """Inputs and targets that `read` takes from `files`, again whenever those change."""

    def __init__(self, name: str, files: list[Path], read: Callable[[], Arrays]) -> None:
        super().__init__(name)
        self._files = files
        self._read = read
        self._stamps: list[Stamp | None] | None = None

    def _refresh(self) -> bool:
        stamps = [stamp(file) for file in self._files]
        if stamps == self._stamps:
            return False
        try:
            inputs, targets = self._read()
            self._inputs, self._targets = _checked(inputs, targets)
            self._white = _white_of(inputs)
        except UNREADABLE as error:
            if self._stamps is None:
                raise TrisaFedError(f"cannot read {self.name}: {error}") from error
            warn_once(f"{self.name} may be half written, so its last contents stay: {error}")
            self._stamps = stamps
            return False
        self._stamps = stamps
        return True

    def _describe(self) -> SiteSummary | None:
        targets, shape = self._targets, self._inputs.shape[1:]
        if targets.dtype.kind in "biu" or targets.ndim > 1:
            return None
        worded = targets.dtype.kind == "U"
        labels = Counter(targets.tolist()) if worded else targets.astype(np.float64)
        target, classes = describe_labels("label", labels)
        sizes: dict[str, Any] = {}
        if len(shape) == 1:
            sizes["columns"] = [Column(name=f"x{i}", kind="number") for i in range(shape[0])]
        elif len(shape) == 3 and shape[0] <= 4:
            height, width = (min(side, MAX_SIDE) for side in shape[1:])
            sizes = {"channels": shape[0], "height": height, "width": width}
            sizes["white"] = self._white
        return SiteSummary(kind="arrays", target=target, classes=classes, **sizes)

    def _summary_to_agree_alone(self) -> SiteSummary | None:
        return self.summary() if self._targets.dtype.kind == "U" else None

    def _build(self, schema: Schema | None) -> Dataset[Any]:
        targets = self._targets
        if schema and targets.ndim == 1:
            _require_same_white(self.name, self._white, schema)
            if schema.columns and self._inputs.shape[1:] != (schema.inputs,):
                shape = tuple(self._inputs.shape[1:])
                raise TrisaFedError(f"{self.name}: inputs are {shape}, not ({schema.inputs},)")
            if schema.task == "classification":
                names, codes = np.unique(targets, return_inverse=True)
                place = f"{self.name}, example {{}}".format
                targets = class_indices([str(name) for name in names], codes, schema, place)
            elif targets.dtype.kind == "U":
                raise TrisaFedError(f"{self.name}: regression needs numbers, but labels are text")
            else:
                targets = targets.astype(np.float32)
        return Examples(self._inputs, _as_tensor(targets)) if len(targets) else no_examples()


class FactorySource(Source):
    """What the user's function returns. It is called once, and its dataset may grow in place."""

    def __init__(self, spec: str) -> None:
        super().__init__(spec)
        made = plugins.call(spec)
        if isinstance(made, tuple | list) and len(made) == 2:
            try:
                inputs, targets = _checked(*(np.asarray(part) for part in made))
                made = Examples(inputs, _as_tensor(targets))
            except (TypeError, ValueError, RuntimeError) as error:
                raise TrisaFedError(f"'{spec}' returned an unusable pair: {error}") from error
        if isinstance(made, IterableDataset):
            raise TrisaFedError(
                f"'{spec}' returned an IterableDataset, of which no part can be held out;"
                " return a dataset with an index, or train on this one with Client.fit"
            )
        if not (isinstance(made, Dataset) and isinstance(made, Sized)):
            raise TrisaFedError(
                f"'{spec}' must return a torch Dataset with a length, or (inputs, targets), "
                f"not {type(made).__name__}"
            )
        self._dataset: Dataset[Any] = made

    def _refresh(self) -> bool:
        return False

    def _describe(self) -> None:
        return None

    def _build(self, schema: Schema | None) -> Dataset[Any]:
        return self._dataset


def as_inputs(array: NDArray[Any]) -> Tensor:
    """Byte images as N×C×H×W, and anything else as float32."""
    if array.dtype.kind not in "biuf" or array.ndim == 0:
        raise ValueError(f"the inputs must be an array of numbers, not of {array.dtype}")
    if array.dtype != np.uint8 or array.ndim not in (3, 4):
        array = _finite("input", array.astype(np.float32))
    elif array.ndim == 3:
        array = array[:, None]
    if array.ndim == 4 and array.shape[3] <= 4 < array.shape[1]:
        array = array.transpose(0, 3, 1, 2)
    return _as_tensor(array[:, None] if array.ndim == 1 else array)


def _white_of(inputs: NDArray[Any]) -> int:
    """What `as_inputs` divides integers by. Floats may be on either scale."""
    return 255 if inputs.dtype == np.uint8 else 1 if inputs.dtype.kind in "iu" else 0


def _require_same_white(name: str, white: int, schema: Schema) -> None:
    if schema.kind == "arrays" and schema.has_range and white not in (0, schema.white):
        own, agreed = ("bytes", "wider integers") if white == 255 else ("wider integers", "bytes")
        raise TrisaFedError(
            f"{name}: the images are {own}, but the run's are {agreed}, and only bytes are divided"
            " by 255; give them one dtype"
        )


def _as_tensor(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _finite(what: str, array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{what} {np.argwhere(~np.isfinite(array))[0, 0]} is NaN or infinite")
    return array


def _checked(inputs: NDArray[Any], targets: NDArray[Any]) -> tuple[Tensor, NDArray[Any]]:
    if inputs.shape[:1] != targets.shape[:1]:
        raise ValueError(f"inputs of shape {inputs.shape} do not match targets of {targets.shape}")
    if targets.dtype.kind == "S":
        targets = np.char.decode(targets, "utf-8")
    targets = targets[:, 0] if targets.shape[1:] == (1,) else targets
    return as_inputs(inputs), _finite("target", targets)


def find_idx(folder: Path, split: Split) -> list[Path]:
    """The images file and the labels file of a split, or nothing if this is no IDX folder."""
    files = sorted(f for f in folder.glob("*[-._]idx[13]*") if not is_hidden(f.name))
    part = [f for f in files if bool(re.search("t10k|test", f.name)) == (split == "test")] or files
    pair = [next((f for f in part if kind in f.name), None) for kind in ("idx3", "idx1")]
    if files and None in pair:
        raise TrisaFedError(f"{folder} needs both an images (idx3) and a labels (idx1) file")
    return [file for file in pair if file]


def read_idx(path: Path) -> NDArray[np.uint8]:
    with path.open("rb") as stored:
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2)[:2] == b"\x1f\x8b" else stored
        magic = file.read(4)
        if len(magic) < 4 or not magic.startswith(b"\0\0\x08"):
            raise ValueError(f"{path.name} is not an IDX file of bytes")
        shape = np.frombuffer(file.read(4 * magic[3]), ">u4", count=magic[3]).tolist()
        _check_shape(path.name, shape, 1)
        # One byte more, so that a file that is too long fails too.
        return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)


def idx_source(images: Path, labels: Path) -> Source:
    files = [images, labels]
    return ArraySource(str(images.parent), files, lambda: (read_idx(images), read_idx(labels)))


def read_npz(path: Path, names: tuple[str, ...], split: Split) -> NDArray[Any]:
    """The first array of those names, as in "x", "x_train" or "train_x"."""
    wanted = [f"{a}_{b}" for n in names for p in PART_NAMES[split] for a, b in ((n, p), (p, n))]
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        keys = {key.lower(): key for key in archive.files}
        for name in (*wanted, *names):
            if name.lower() in keys:
                assert archive.zip
                _check_header(archive.zip, keys[name.lower()])
                return np.asarray(archive[keys[name.lower()]])
        raise ValueError(f"it has no array '{names[0]}', only {', '.join(archive.files)}")


def _check_header(archive: zipfile.ZipFile, key: str) -> None:
    """A small file can inflate to any size, which its arrays declare before their values."""
    with archive.open(key if key in archive.namelist() else f"{key}.npy") as member:
        major, _ = npy.read_magic(member)
        shape, _, dtype = (npy.read_array_header_2_0 if major > 1 else npy.read_array_header_1_0)(
            member
        )
    is_image = dtype == np.uint8 and len(shape) in (3, 4)  # all else is widened to float32
    _check_shape(f"'{key}'", shape, 1 if is_image else max(4, dtype.itemsize))


def _check_shape(what: str, shape: Sequence[int], itemsize: int) -> None:
    if math.prod(shape) * itemsize > MAX_GIB << 30:
        raise ValueError(f"{what} of shape {tuple(shape)} would take over {MAX_GIB} GiB")


def read_npz_inputs(path: Path, schema: Schema) -> Tensor:
    try:
        inputs = read_npz(path, INPUT_NAMES, "test")
        _require_same_white(str(path), _white_of(inputs), schema)
        _check_shape("the input", inputs.shape, 4)
        return as_floats(as_inputs(inputs))
    except UNREADABLE as error:
        raise TrisaFedError(f"cannot read {path}: {error}") from error


def npz_source(path: Path, label: str | None, split: Split) -> Source:
    def read() -> Arrays:
        targets = read_npz(path, (label,) if label else TARGET_NAMES, split)
        return read_npz(path, INPUT_NAMES, split), targets

    return ArraySource(str(path), [path], read)
