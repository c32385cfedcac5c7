"""CSV and Parquet files, described for the other sites and encoded as they agreed."""

import os
import re
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trisafed.common.data.base import Source, Split, class_indices, warn_once
from trisafed.common.data.cells import Cells
from trisafed.common.data.disclosure import describe_labels, describe_numbers, describe_words
from trisafed.common.data.examples import Examples, no_examples
from trisafed.common.data.files import TABLE_SUFFIXES, Listing, Stamp, stamp
from trisafed.common.data.schema import (
    SPARE_SLOTS,
    Column,
    Kind,
    Schema,
    SiteSummary,
    column_key,
    merge_kinds,
    value_key,
)
from trisafed.common.data.sheet import Sheet, read_sheet
from trisafed.common.errors import TrisaFedError

MAX_INPUT_VALUES = 1 << 30
MAX_DEVIATIONS = 10
MAX_DIFFERENT_WORDS = 10_000
IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid)|index|unnamed: \d+|__index_level_\d+__)|.*[a-z]I[Dd]"
)


@dataclass
class _File:
    stamp: Stamp | None
    sheet: Sheet | None
    encoded: tuple[Schema, Examples] | None = None


class TableSource(Source):
    def __init__(self, path: Path, label: str, split: Split) -> None:
        super().__init__(str(path))
        self._label = label
        self._listing = Listing(path, TABLE_SUFFIXES, split)
        self._files: dict[str, _File] = {}

    def _refresh(self) -> bool:
        stamps = {path: stamp(path) for path in self._listing.files()}
        if stamps == {path: file.stamp for path, file in self._files.items()}:
            return False
        files = {path: file for path, file in self._files.items() if path in stamps}
        for path, seen in stamps.items():
            known = files.get(path)
            if known is None or known.stamp != seen:
                sheet = read_sheet(path, [self._label], self._label, growing=known is not None)
                files[path] = _File(seen, sheet or (known.sheet if known else None))
        self._files = files
        return True

    def _describe(self) -> SiteSummary:
        sheets = [file.sheet for file in self._files.values() if file.sheet]
        names = {key: name for sheet in sheets for key, name in sheet.names.items()}
        label = names.pop(column_key(self._label), self._label)
        if identifiers := [name for name in names.values() if IDENTIFIER.fullmatch(name)]:
            warn_once(f"{self.name}: identifiers are not used: {', '.join(identifiers)}")
        columns = [_describe(name, sheets) for name in names.values() if name not in identifiers]
        if sheets and _kind(label, sheets) == "number":
            numbers = np.concatenate([sheet[label].numbers for sheet in sheets])
            target, classes = describe_labels(label, numbers[~np.isnan(numbers)])
        else:
            target, classes = describe_labels(label, _counts(label, sheets))
        return SiteSummary(kind="table", columns=columns, target=target, classes=classes)

    def _build(self, schema: Schema | None) -> Examples:
        schema = self._require(schema, "table")
        _check_size(
            self.name, sum(len(f.sheet.rows) for f in self._files.values() if f.sheet), schema
        )
        parts = []
        for file in self._files.values():
            if file.sheet:
                if file.encoded is None or file.encoded[0] != schema:
                    file.encoded = schema, self._encode(file.sheet, schema)
                parts.append(file.encoded[1])
        if len(parts) < 2:
            return parts[0] if parts else no_examples()
        fields = ("inputs", "targets", "identities")
        return Examples(*(torch.cat([getattr(part, name) for part in parts]) for name in fields))

    def _encode(self, sheet: Sheet, schema: Schema) -> Examples:
        labels = sheet[self._label]
        if schema.task == "regression":
            labelled = ~np.isnan(labels.numbers)
            targets = torch.tensor(labels.numbers[labelled])
        else:
            names, codes = labels.words
            labelled = codes >= 0
            targets = torch.from_numpy(class_indices(names, codes, schema, labels.place))
        inputs = _encode_inputs(sheet, schema)
        identities = sheet.rows[labelled] + zlib.crc32(os.fsencode(Path(sheet.path).name))
        inputs = inputs if labelled.all() else inputs[labelled]
        return Examples(torch.from_numpy(inputs), targets, torch.from_numpy(identities))


def read_rows(paths: list[str], schema: Schema) -> Tensor:
    wanted = [column.name for column in schema.columns]
    sheets = []
    for path in paths:
        if (sheet := read_sheet(path, wanted, None)) is None:
            raise TrisaFedError(f"{path} is empty or unfinished")
        sheets.append(sheet)
    _check_size(paths[0], sum(len(sheet.rows) for sheet in sheets), schema)
    return torch.from_numpy(np.concatenate([_encode_inputs(sheet, schema) for sheet in sheets]))


def _check_size(name: str, rows: int, schema: Schema) -> None:
    if rows * schema.inputs > MAX_INPUT_VALUES:
        raise TrisaFedError(f"{name}: {rows} rows of {schema.inputs} inputs would take over 4 GiB")


def _kind(name: str, sheets: list[Sheet]) -> Kind:
    return merge_kinds(name, {sheet.path: sheet[name].kind for sheet in sheets})


def _counts(name: str, sheets: list[Sheet]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for sheet in sheets:
        counts.update(sheet[name].counts())
    return counts


def _describe(name: str, sheets: list[Sheet]) -> Column:
    kind = _kind(name, sheets)
    if kind in ("number", "date"):
        values = np.concatenate([_values(sheet[name], kind) for sheet in sheets])
        return describe_numbers(name, values, kind)
    if kind != "category":
        return Column(name=name, kind=kind)
    column = Column(name=name, kind="text")
    if len(spellings := _counts(name, sheets)) <= MAX_DIFFERENT_WORDS:
        counts: Counter[str] = Counter()
        for spelling, count in spellings.items():
            counts[value_key(spelling)] += count
        column = describe_words(name, counts)
    if column.kind == "text":
        warn_once(f"{sheets[0].path}: column '{name}' looks like free text, which is not used")
    return column


def _values(cells: Cells, kind: Kind) -> NDArray[np.float64]:
    return cells.dates if kind == "date" else cells.numbers


def _encode_inputs(sheet: Sheet, schema: Schema) -> NDArray[np.float32]:
    inputs = np.zeros((len(sheet.rows), schema.inputs), np.float32)
    start = 0
    for column in schema.columns:
        cells, block = sheet[column.name], inputs[:, start : start + column.width]
        start += column.width
        kind = cells.kind if column.kind == "unknown" else column.kind
        if kind == "category":
            names, codes = cells.words
            slots = np.array([_slot(value_key(name), column) for name in names], np.int64)
            block[codes >= 0, slots[codes[codes >= 0]]] = 1
        elif column.scale:
            deviations = (_values(cells, kind) - column.centre) / column.scale
            block[:, 0] = np.nan_to_num(deviations).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        else:  # nobody could tell the scale, and this brings any size near 1
            block[:, 0] = np.nan_to_num(np.arcsinh(_values(cells, kind)) / 4)
    return inputs


def _slot(value: str, column: Column) -> int:
    if value in column.categories:
        return column.categories.index(value)
    return column.width - 1 - zlib.crc32(value.encode()) % SPARE_SLOTS
