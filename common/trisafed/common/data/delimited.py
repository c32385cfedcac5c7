"""Splitting a CSV or TSV file into cells, however it was saved."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from trisafed.common.data.base import warn_once
from trisafed.common.data.schema import MAX_COLUMNS, column_key
from trisafed.common.errors import TrisaFedError

SEPARATORS = ",;\t|"
ROWS_SEARCHED = 50
COMMENT = re.compile(rf"#+\s|#[^{SEPARATORS}]*$")  # but #12 may be the first cell of a row


@dataclass(frozen=True)
class Grid:
    """Cells as they were stored. `rows` holds their numbers as a spreadsheet shows them."""

    names: list[str]
    table: pa.Table
    rows: NDArray[np.int64]
    separator: str = ""


def split_cells(path: str, data: bytes, wanted: Collection[str], growing: bool) -> Grid | None:
    """The cells below the row that names the wanted columns. None if nothing is written yet."""
    # A last line with no line break is whole only if nobody is still writing it.
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    if data[end:] and growing:
        warn_once(f"{path}: the last line waits for its line break")
        data = data[:end]
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TrisaFedError(f"{path}, row {line}: not UTF-8 text; save it as CSV UTF-8") from error
    if not text or text.isspace():
        return None
    separator, names, header_row, start = _find_header(path, text[: 1 << 20], wanted)
    if len(names) > MAX_COLUMNS:
        raise TrisaFedError(f"{path} has {len(names)} columns; the limit is {MAX_COLUMNS}")
    table, rows = _read_body(path, text[start:], separator, len(names), header_row, growing)
    return Grid(names, table, rows, separator)


def _find_header(path: str, head: str, wanted: Collection[str]) -> tuple[str, list[str], int, int]:
    """The separator, the names, the header's row number and where the data starts."""
    keys = {column_key(name) for name in wanted}
    found = []
    for separator in SEPARATORS:
        stream = io.StringIO(head, newline="")
        reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
        rows: list[tuple[list[str], int]] = []
        with contextlib.suppress(csv.Error):  # a huge cell: the rows before it still count
            rows.extend((row, stream.tell()) for row in itertools.islice(reader, ROWS_SEARCHED))
        for number, (names, start) in enumerate(rows, 1):
            matches = len(keys.intersection(map(column_key, names)))
            rank = matches, sum(map(bool, names)) > 1, -number, len(names)
            found.append((rank, separator, names, number, start, rows[number:]))
    if not found:
        raise TrisaFedError(f"{path} does not look like a table")
    _, separator, names, number, start, below = max(found, key=lambda candidate: candidate[0])
    # Some programs end only the header, or only the data rows, with a separator.
    width = max((len(row) for row, _ in below[:1]), default=0)
    if width > len(names) and not any(below[0][0][len(names) :]):
        names += [""] * (width - len(names))
    elif width > 1 and not any(names[width:]):
        names = names[:width]
    return separator, names, number, start


def _read_body(
    path: str, body: str, separator: str, width: int, header_row: int, growing: bool
) -> tuple[pa.Table, NDArray[np.int64]]:
    # An open quote swallows the rest of a file in silence, so a marker is put at its end.
    marker = "end" + separator * width
    uneven: list[pyarrow.csv.InvalidRow] = []

    def note(row: pyarrow.csv.InvalidRow) -> str:
        uneven.append(row)
        return "skip"

    unterminated = not body.endswith(("\n", "\r"))
    names = [str(index) for index in range(width)]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader((body + "\n" * unterminated + marker).encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise TrisaFedError(f"cannot read {path}: {error}") from error
    last = len(table) + len(uneven)
    rows = np.delete(np.arange(1, last + 1), [row.number - 1 for row in uneven])
    if not uneven or uneven[-1].text != marker:
        problem = f"{path}, row {header_row + last}: a quote is opened and never closed"
        if not growing:
            raise TrisaFedError(problem)
        warn_once(problem)
        rows = rows[rows < last]
    left_out = []
    for row in uneven:
        if row.number == last or COMMENT.match(row.text) or not row.text.strip(f" \t{separator}"):
            continue
        problem = (
            f"{path}, row {header_row + row.number}: {row.actual_columns} cells, "
            f"but the header has {width}"
        )
        is_footnote = row.actual_columns == 1 and len(rows) and row.number > rows[-1]
        is_cut_short = unterminated and row.number == last - 1 and row.actual_columns < width
        if not (is_footnote or is_cut_short):
            raise TrisaFedError(f"{problem}; a value with '{separator}' in it needs quotes")
        left_out.append(problem)
    if left_out:
        warn_once(f"{left_out[0]}; the {len(left_out)} such row(s) at the end are left out")
    return table.slice(0, len(rows)), header_row + rows
