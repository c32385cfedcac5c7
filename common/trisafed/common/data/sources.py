"""The forms of `--data`."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from trisafed.common.data import arrays
from trisafed.common.data.base import Source, Split, warn_once
from trisafed.common.data.examples import Examples, hold_out
from trisafed.common.data.files import IMAGE_SUFFIXES, TABLE_SUFFIXES, WORKBOOK_SUFFIXES, Listing
from trisafed.common.data.schema import Schema, agree
from trisafed.common.errors import TrisaFedError
from trisafed.common.plugins import require_extra
from trisafed.common.settings import Data

__all__ = ["Source", "load_train_and_test", "open_source", "read_inputs"]

SAMPLE = Path(__file__).with_name("sample")
DOWNLOADABLE = ("fashion-mnist", "mnist", "cifar10")
_TEST_SHARE = 0.15


def open_source(spec: str, *, label: str | None = None, split: Split = "train") -> Source:
    """The data that `spec` names. `split` matters only where there are train and test parts."""
    if spec in DOWNLOADABLE:
        from trisafed.common.data.downloads import DOWNLOADS

        return DOWNLOADS[spec].open(split)
    path = SAMPLE if spec == "sample" else Path(spec).expanduser()
    if not path.exists():
        if re.fullmatch(r"[\w.]+:[\w.]+", spec):
            return arrays.FactorySource(spec)
        raise TrisaFedError(
            f"there is no file or folder '{spec}'; data is a path, pkg.mod:factory, or one of "
            f"sample, {', '.join(DOWNLOADABLE)}"
        )
    try:
        return _open_path(path.absolute(), label, split)
    except OSError as error:
        raise TrisaFedError(f"cannot read {path}: {error}") from error


def load_train_and_test(
    spec: str, label: str | None, settings: Data
) -> tuple[Dataset[Any], Dataset[Any], Schema | None]:
    """All of a source in one place. If it has no test part, one is held out."""
    source = open_source(spec, label=label)
    summary = source.summary()
    schema = agree({spec: summary}, settings.classes, settings.task) if summary else None
    train = source.load(schema)
    if isinstance(train, Examples) and not isinstance(source, arrays.FactorySource):
        test = open_source(spec, label=label, split="test").load(schema)
        if isinstance(test, Examples) and not torch.equal(train.inputs, test.inputs):
            return train, test, schema
    return *hold_out(train, _TEST_SHARE), schema


def _open_path(path: Path, label: str | None, split: Split) -> Source:
    if path.suffix.lower() == ".npz":
        return arrays.npz_source(path, label, split)
    if idx := arrays.find_idx(path, split):
        return arrays.idx_source(*idx)
    if label or path.is_file():
        _check_for_workbooks(path)
    if path.is_file() and path.suffix.lower() not in (*TABLE_SUFFIXES, ".txt"):
        raise TrisaFedError(f"{path}: a data file must be .csv, .tsv, .parquet or .npz")
    has_tables = bool(Listing(path, TABLE_SUFFIXES).files())
    has_images = path.is_dir() and bool(Listing(path, IMAGE_SUFFIXES).files())
    if label and (has_tables or not has_images):
        require_extra("pyarrow", "tables", "reading tables")
        from trisafed.common.data.tables import TableSource

        return TableSource(path, label, split)
    if has_tables and not has_images:
        raise TrisaFedError(f"{path}: say which column to predict, with --label COLUMN")
    require_extra("PIL", "images", "reading images")
    from trisafed.common.data.images import ImageSource

    return ImageSource(path, split)


def _check_for_workbooks(path: Path) -> None:
    problem = "is a workbook, which is not read; save its sheet as CSV UTF-8"
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        raise TrisaFedError(f"{path} {problem}")
    if path.is_dir() and (workbooks := Listing(path, WORKBOOK_SUFFIXES).files()):
        warn_once(f"{workbooks[0]} {problem}")


def read_inputs(path: Path, schema: Schema) -> tuple[Tensor, dict[str, list[str]]]:
    """The model's inputs for new rows or images, and columns that tell which is which."""
    if not path.exists():
        raise TrisaFedError(f"there is no file or folder '{path}'")
    suffixes = {"table": TABLE_SUFFIXES, "images": IMAGE_SUFFIXES, "arrays": (".npz",)}[schema.kind]
    if schema.kind == "table":
        _check_for_workbooks(path)
    if not (files := Listing(path, suffixes).files()):
        raise TrisaFedError(f"there are no {', '.join(suffixes[:3])} files in {path}")
    if schema.kind == "table":
        require_extra("pyarrow", "tables", "reading tables")
        from trisafed.common.data.table_inputs import read_rows

        return read_rows(files, schema)
    if schema.kind == "images":
        require_extra("PIL", "images", "reading images")
        from trisafed.common.data.images import read_images

        return read_images(files, schema), {"file": files}
    return arrays.read_npz_inputs(path, schema), {}
