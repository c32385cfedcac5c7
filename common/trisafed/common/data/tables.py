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
from trisafed.common.data.disclosure import (
    ROWS_FOR_SCALE,
    describe_labels,
    describe_numbers,
    describe_words,
)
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
MIN_SPREAD = 0.02  # of the run's; a column that varies less than this is lost on the model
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

    @property
    def _sheets(self) -> list[Sheet]:
        return [file.sheet for file in self._files.values() if file.sheet]

    def _describe(self) -> SiteSummary:
        sheets = self._sheets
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
        _check_size(self.name, self._sheets, schema)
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
        labels, agreed = sheet[self._label], schema.target.name
        # A site may have its own name for the label, but not take another column for it.
        is_input = column_key(self._label) in (column_key(c.name) for c in schema.columns)
        if is_input or (agreed in sheet and sheet[agreed] is not labels):
            raise TrisaFedError(f"the run predicts '{agreed}', but --label is '{self._label}'")
        if schema.task == "regression":
            _check_unit(sheet, self._label, schema.target)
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


def read_rows(paths: list[str], schema: Schema) -> tuple[Tensor, dict[str, list[str]]]:
    """The inputs of new rows, and the columns that identify them."""
    wanted = [column.name for column in schema.columns]
    sheets = []
    for path in paths:
        if (sheet := read_sheet(path, wanted, None)) is None:
            raise TrisaFedError(f"{path} is empty or unfinished")
        sheets.append(sheet)
    _check_size(paths[0], sheets, schema)
    inputs = np.concatenate([_encode_inputs(sheet, schema) for sheet in sheets])
    for sheet in sheets:
        _warn_of_guesses(sheet, schema)
    names = {}
    for key, name in sheets[0].names.items():
        is_identifier = IDENTIFIER.fullmatch(name) and key != column_key(schema.target.name)
        if is_identifier and all(name in sheet for sheet in sheets):
            held = (sheet[name].words for sheet in sheets)
            names[name] = [words[i] if i >= 0 else "" for words, codes in held for i in codes]
    return torch.from_numpy(inputs), names


def _warn_of_guesses(sheet: Sheet, schema: Schema) -> None:
    """A model answers as confidently for a row that tells it nothing."""
    empty = np.ones(len(sheet.rows), bool)
    for column in schema.columns:
        cells = sheet[column.name]
        if column.kind not in ("category", "unknown"):
            empty &= np.isnan(_values(cells, column.kind))
            continue
        words, codes = cells.words
        empty &= codes < 0
        unseen = (i for i, word in enumerate(words) if value_key(word) not in column.categories)
        if column.categories and (code := next(unseen, None)) is not None:
            warn_once(
                f"{cells.place(int((codes == code).argmax()))}: {words[code][:60]!r} was rare or "
                f"absent in training; the model knows {', '.join(column.categories)}"
            )
    if empty.any():
        rows = sheet.rows[empty]
        warn_once(f"{sheet.path}: {len(rows)} row(s) give the model no value, as row {rows[0]}")


def _check_size(name: str, sheets: list[Sheet], schema: Schema) -> None:
    rows = sum(len(sheet.rows) for sheet in sheets)
    if rows * schema.inputs > MAX_INPUT_VALUES:
        raise TrisaFedError(f"{name}: {rows} rows of {schema.inputs} inputs would take over 4 GiB")


def _check_unit(sheet: Sheet, name: str, column: Column) -> None:
    """Grams among kilograms are clipped, and kilograms among grams all look alike."""
    if column.kind != "number" or column.rough or not column.scale:
        return
    values = sheet[name].numbers
    deviations = (values[~np.isnan(values)] - column.centre) / column.scale
    are_clipped = 2 * (np.abs(deviations) > MAX_DEVIATIONS).sum() > len(deviations)
    are_alike = len(deviations) >= ROWS_FOR_SCALE and 1e-9 < deviations.std() < MIN_SPREAD
    if are_clipped or are_alike:
        warn_once(
            f"{sheet.path}: column '{name}' is on another scale than the run's "
            f"({column.centre:.3g} ± {column.scale:.3g}); check that all files use the same unit"
        )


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
    return cells.dates if kind == "date" else cells.flags if kind == "flag" else cells.numbers


def _encode_inputs(sheet: Sheet, schema: Schema) -> NDArray[np.float32]:
    if lacking := [repr(column.name) for column in schema.columns if column.name not in sheet]:
        used = {column_key(column.name) for column in schema.columns}
        others = [name for key, name in sheet.names.items() if key not in used]
        raise TrisaFedError(
            f"{sheet.path} has no column {', '.join(lacking[:20])}; the model needs each, even if "
            f"empty. The file's other columns: {', '.join(others[:20]) or 'none'}"
        )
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
            _check_unit(sheet, column.name, column)
            deviations = (_values(cells, kind) - column.centre) / column.scale
            block[:, 0] = np.nan_to_num(deviations).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        else:  # nobody could tell the scale, and this brings any size near 1
            block[:, 0] = np.nan_to_num(np.arcsinh(_values(cells, kind)) / 4)
    return inputs


def _slot(value: str, column: Column) -> int:
    if value in column.categories:
        return column.categories.index(value)
    return column.width - 1 - zlib.crc32(value.encode()) % SPARE_SLOTS
