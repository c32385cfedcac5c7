"""The rows of a table as the model's inputs, in the way that the sites agreed."""

import zlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trisafed.common.data.base import check_size, warn_once
from trisafed.common.data.disclosure import ROWS_FOR_SCALE
from trisafed.common.data.schema import SPARE_SLOTS, Column, Schema, column_key, value_key
from trisafed.common.data.sheet import IDENTIFIER, Sheet, read_sheet
from trisafed.common.errors import TrisaFedError

MAX_DEVIATIONS = 10
MIN_SPREAD = 0.02  # of the run's; a column that varies less than this is lost on the model


def encode_inputs(sheet: Sheet, schema: Schema) -> NDArray[np.float32]:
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
            check_unit(sheet, column.name, column)
            deviations = (cells.values(kind) - column.centre) / column.scale
            block[:, 0] = np.nan_to_num(deviations).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        else:  # nobody could tell the scale, and this brings any size near 1
            block[:, 0] = np.nan_to_num(np.arcsinh(cells.values(kind)) / 4)
    return inputs


def _slot(value: str, column: Column) -> int:
    if value in column.categories:
        return column.categories.index(value)
    return column.width - 1 - zlib.crc32(value.encode()) % SPARE_SLOTS


def check_unit(sheet: Sheet, name: str, column: Column) -> None:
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


def read_rows(paths: list[str], schema: Schema) -> tuple[Tensor, dict[str, list[str]]]:
    """The inputs of new rows, and the columns that identify them."""
    wanted = [column.name for column in schema.columns]
    sheets = []
    for path in paths:
        if (sheet := read_sheet(path, wanted, None)) is None:
            raise TrisaFedError(f"{path} is empty or unfinished")
        sheets.append(sheet)
    check_size(paths[0], sum(len(sheet.rows) for sheet in sheets), 4 * schema.inputs)
    inputs = np.concatenate([encode_inputs(sheet, schema) for sheet in sheets])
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
            empty &= np.isnan(cells.values(column.kind))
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
