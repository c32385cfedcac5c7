"""One CSV or Parquet file, as named columns."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from trisafed.common.data.base import warn_once
from trisafed.common.data.cells import Cells, is_missing, lacks_label
from trisafed.common.data.delimited import Grid, split_cells
from trisafed.common.data.files import stamp
from trisafed.common.data.schema import column_key, tidy
from trisafed.common.errors import TrisaFedError
from trisafed.common.plugins import suggestion

MAX_FILE_BYTES = 1 << 30
QUIET_SECONDS = 1.0
IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?(id|uuid)|index|unnamed: \d+|__index_level_\d+__)|.*[a-z]I[Dd]"
)
TOTAL = re.compile(r"(?i)(grand |sub)?totals?:?|sum:?")


class Sheet:
    """The rows that hold something or, given a label column, that hold a label."""

    def __init__(self, path: str, grid: Grid, label: str | None) -> None:
        self.path = path
        self.names: dict[str, str] = {}
        self._separator = grid.separator
        columns = self._named_columns(grid)
        keep = np.zeros(len(grid.rows), bool)
        repeats_header = np.full(len(grid.rows), bool(grid.separator))
        for key, cells in columns.items():
            is_text = pa.types.is_string(cells.type)
            keep |= np.asarray(
                (pc.not_equal(cells, "") if is_text else cells.is_valid()).fill_null(False)
            )
            if repeats_header.any():  # files that were joined end to end
                repeats_header &= np.asarray(pc.equal(cells, self.names[key]))
        keep &= ~repeats_header
        if label:
            unlabelled = keep.copy()
            unlabelled[keep] = lacks_label(columns[self._key(label)].filter(keep))
            if unlabelled.any():
                row = grid.rows[unlabelled][0]
                warn_once(f"{path}: rows without '{label}' are left out, such as row {row}")
            keep &= ~unlabelled
        self.rows = grid.rows[keep]
        self._columns = {
            key: Cells(cells.filter(keep), partial(self._place, key), lambda: self._decimal_mark)
            for key, cells in columns.items()
        }
        if grid.separator and len(self.rows) > 1:
            self._refuse_totals(next(iter(columns.values())).filter(keep))

    def __getitem__(self, name: str) -> Cells:
        return self._columns[self._key(name)]

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self.names

    def _key(self, name: str) -> str:
        if name not in self:
            hint = suggestion(name, list(self.names.values())[:100])
            raise TrisaFedError(f"{self.path} has no column '{name}'; {hint}")
        return column_key(name)

    def _place(self, key: str, index: int) -> str:
        return f"{self.path}, row {self.rows[index]}, column '{self.names[key]}'"

    def _named_columns(self, grid: Grid) -> dict[str, pa.Array]:
        columns = {}
        for index, (name, stored) in enumerate(zip(grid.names, grid.table.columns, strict=True)):
            name = tidy(name)
            try:
                cells = _as_cells(name, stored)
            except pa.ArrowException as error:
                raise TrisaFedError(f"{self.path}: column '{name}' holds {stored.type}") from error
            if grid.separator and pc.any(pc.starts_with(cells, '"')).as_py():  # as in: 1, "a"
                cells = pc.replace_substring_regex(cells, '^"(.*)"$', r"\1")
            if column_key(name) in columns:
                raise TrisaFedError(f"{self.path} has two columns named '{name}'")
            if name:
                columns[column_key(name)], self.names[column_key(name)] = cells, name
            elif index and not is_missing(cells).all():  # a nameless first column numbers the rows
                raise TrisaFedError(f"{self.path}: column {index + 1} has values but no name")
        return columns

    def _refuse_totals(self, first_column: pa.Array) -> None:
        last = first_column[-1]
        if TOTAL.fullmatch(last.as_py()) and pc.sum(pc.equal(first_column, last)).as_py() == 1:
            raise TrisaFedError(f"{self.path}, row {self.rows[-1]}: remove this row of totals")

    @cached_property
    def _decimal_mark(self) -> str | None:
        marks = {cells.decimal_mark for cells in self._columns.values()} - {None}
        if marks:
            return marks.pop() if len(marks) == 1 else None
        # Semicolons suggest a decimal comma. Elsewhere, 1.234 means what it does to a program.
        has_commas = any(cells.has_numbers_with_commas for cells in self._columns.values())
        return None if has_commas or self._separator == ";" else "."


def _as_cells(name: str, stored: pa.ChunkedArray) -> pa.Array:
    """float64 or strings. An identifier keeps all of its digits."""
    is_float, is_identifier = pa.types.is_floating(stored.type), IDENTIFIER.fullmatch(name)
    if is_float and is_identifier:
        with suppress(pa.ArrowInvalid):  # it holds fractions
            return stored.cast(pa.int64()).cast(pa.string()).combine_chunks()
    if is_float or (pa.types.is_decimal(stored.type) and not is_identifier):
        return stored.cast(pa.float64()).combine_chunks()
    return pc.utf8_trim_whitespace(stored.cast(pa.string()).combine_chunks())


def read_sheet(
    path: str, wanted: Collection[str], label: str | None, *, growing: bool = False
) -> Sheet | None:
    """None if the file is empty or unfinished. `wanted` are names that its header holds."""
    try:
        if Path(path).stat().st_size > MAX_FILE_BYTES:
            raise TrisaFedError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB; split it into files")
        before, data = stamp(path), Path(path).read_bytes()
        if path.lower().endswith((".parquet", ".pq")):
            grid = _read_parquet(path, data)
        else:
            if before and not growing and data and not data.endswith((b"\n", b"\r")):
                # Only time tells a missing final line break from a line that is being written.
                time.sleep(np.clip(before[0] / 1e9 + QUIET_SECONDS - time.time(), 0, QUIET_SECONDS))
                growing = stamp(path) != before
            grid = split_cells(path, data, wanted, growing)
    except FileNotFoundError:
        return None
    except (OSError, pa.ArrowException) as error:
        raise TrisaFedError(f"cannot read {path}: {error}") from error
    return Sheet(path, grid, label) if grid else None


def _read_parquet(path: str, data: bytes) -> Grid | None:
    if b"PAR1".startswith(data[:4]) and not data[4:].endswith(b"PAR1"):
        warn_once(f"{path} is unfinished, and waits until it is complete")
        return None
    table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    return Grid(table.column_names, table, np.arange(1, len(table) + 1))
