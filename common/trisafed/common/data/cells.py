"""Reading a column's cells as numbers, dates or words."""

import re
import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trisafed.common.data.schema import DASHES, FEW_CLASSES, FLAGS, MAX_NUMBER, Kind
from trisafed.common.errors import TrisaFedError

MISSING = ["", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat", "\\n", "?"]
MISSING_NUMBER = [*DASHES, "none", "missing", "unknown"]  # as words, these count
SPACES = " \u00a0\u202f\u2009"
CURRENCY = "[$€£¥₹]"
NUMBER_SHAPES = {
    mark: rf"^[+-]?((\d+|[1-9]\d?\d?({group}\d\d\d?)*{group}\d\d\d)"
    rf"({point}\d*)?|{point}\d+)(e[+-]?\d+)?$"
    for mark, point, group in ((".", r"\.", f"[,{SPACES}'’]"), (",", ",", f"[.{SPACES}'’]"))
}
DATE_SHAPE = (
    r"^(?P<day>\d{1,4}[-/. ]+(?:\d{1,2}|[a-z]{3,9})[-/., ]+\d{1,4}|[a-z]{3,9}\.? \d{1,2},? \d{4})"
    r"(?:[t, ]+\d{1,2}:\d\d.*)?$"
)
DATE_FORMATS = ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%d %b %y", "%b %d %Y", "%B %d %Y"]
DAY_FIRST, MONTH_FIRST = ["%d %m %Y", "%d %m %y"], ["%m %d %Y", "%m %d %y"]
DAYS_AHEAD = 3650  # any later, and a year of two digits may well be a year of birth

Floats = NDArray[np.float64]


def _mask(flags: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(flags.fill_null(False))


def _blank(cells: pa.Array, spellings: list[str]) -> pa.Array:
    return pc.if_else(pc.is_in(cells, pa.array(spellings)), None, cells)


def _distinct(cells: pa.Array) -> tuple[list[str], NDArray[Any]]:
    encoded = cells.dictionary_encode()
    return encoded.dictionary.to_pylist(), np.asarray(encoded.indices.fill_null(-1))


def is_missing(cells: pa.Array) -> NDArray[np.bool_]:
    if pa.types.is_string(cells.type):
        cells = _blank(pc.utf8_lower(cells), MISSING)
    return _mask(pc.is_null(cells, nan_is_null=True))


def lacks_label(cells: pa.Array) -> NDArray[np.bool_]:
    """A dash is a class beside words, or yes alone, but a gap among yes and no, or numbers."""
    if (
        pa.types.is_string(cells.type)
        and (dashes := _mask(pc.is_in(cells, pa.array(DASHES)))).any()
    ):
        column = Cells(cells, str, lambda: None)
        if column.kind == "number" or (column.kind == "flag" and {0, 1} <= set(column.numbers)):
            return is_missing(cells) | dashes
    return is_missing(cells)


class Cells:
    """One column of one file: strings without outer spaces, or float64."""

    def __init__(
        self, cells: pa.Array, place: Callable[[int], str], file_mark: Callable[[], str | None]
    ) -> None:
        self._cells = cells
        self.place = place
        self._file_mark = file_mark

    @cached_property
    def kind(self) -> Kind:
        if self._plain is not None:
            return "unknown" if np.isnan(self._plain).all() else "number"
        filled = len(self._text) - self._text.null_count
        flags = _mask(pc.is_in(self._text, pa.array(list(FLAGS)))).sum()
        if flags == filled:
            return "flag" if filled else "unknown"
        shaped: dict[Kind, int] = {
            "number": (self._fits["."] | self._fits[","]).sum() - self._text.null_count - flags,
            "date": filled - (self._days.null_count - self._text.null_count),
        }
        for kind, count in shaped.items():
            # Odd cells are mistakes that reading points out, except in a scale like 1, 2, 3+.
            is_scale = filled - count >= 5 and len(self._text.unique()) <= FEW_CLASSES
            if 2 * count >= filled and not is_scale:
                return kind
        return "category"

    @cached_property
    def words(self) -> tuple[list[str], NDArray[Any]]:
        """The different values, and which one each row has (-1 if none)."""
        return _distinct(pc.if_else(is_missing(self._cells), None, self._cells.cast(pa.string())))

    def counts(self) -> Counter[str]:
        names, codes = self.words
        return Counter(dict(zip(names, np.bincount(codes[codes >= 0]).tolist(), strict=True)))

    def values(self, kind: Kind) -> Floats:
        if kind == "flag":
            shaped = pc.match_substring_regex(self._bare, r"^[01]([.,]0+)?$").fill_null(True)
            self.refuse(~_mask(shaped), "is neither yes nor no; correct or empty it")
        return self.dates if kind == "date" else self.numbers

    @cached_property
    def numbers(self) -> Floats:
        """NaN where a value is missing."""
        values = self._plain
        if values is None or (self._is_dotted_thousands() and self._file_mark() != "."):
            values = self._formatted_numbers()
        self.refuse(np.abs(values) > MAX_NUMBER, "is too large")
        return values

    @cached_property
    def dates(self) -> Floats:
        """Days since 1970, NaN where missing. The time of day is dropped."""
        days, codes = _distinct(self._days)
        day_first = _day_numbers(days, DAY_FIRST).take(codes)
        month_first = _day_numbers(days, MONTH_FIRST).take(codes)
        filled = _mask(self._text.is_valid())
        self.refuse(filled & np.isnan(day_first) & np.isnan(month_first), "is not a date")
        ahead = np.fmin(day_first, month_first) > time.time() / 86400 + DAYS_AHEAD
        if ahead.any():
            short = ~_mask(pc.match_substring_regex(self._days, r"\d{4}"))
            self.refuse(ahead & short, "may be in this century or the last; write the year in full")
        if np.isnan(day_first[filled]).any():
            self.refuse(filled & np.isnan(month_first), "has its day first, unlike other rows")
            return month_first
        if not np.isnan(month_first[filled]).any():
            dotted = _mask(pc.match_substring(self._days, "."))  # only ever written day first
            problem = "may have its day or its month first; write dates as 2024-12-31"
            self.refuse(filled & ~dotted & (day_first != month_first), problem)
        return day_first

    @cached_property
    def decimal_mark(self) -> str | None:
        """The mark that this column must be using, if its values leave no doubt."""
        if self._plain is not None:
            has_fraction = (self._plain > np.floor(self._plain)).any()
            return "." if has_fraction and not self._is_dotted_thousands() else None
        marks = [mark for mark, fits in self._fits.items() if fits.all()]
        return marks[0] if len(marks) == 1 else None

    @property
    def has_numbers_with_commas(self) -> bool:
        return self._plain is None and self._has(",") and self.kind == "number"

    def refuse(self, wrong: NDArray[np.bool_], problem: str) -> None:
        if wrong.any():
            first = int(wrong.argmax())
            raise TrisaFedError(f"{self.place(first)}: {str(self._cells[first])[:60]!r} {problem}")

    @cached_property
    def _text(self) -> pa.Array:
        return _blank(pc.utf8_lower(self._cells.cast(pa.string())), MISSING + MISSING_NUMBER)

    @cached_property
    def _plain(self) -> Floats | None:
        """The fast path, for numbers as programs write them."""
        try:
            cells = self._text if pa.types.is_string(self._cells.type) else self._cells
            cells[:100].cast(pa.float64())  # a failing cast is slow, so fail on a few
            return np.asarray(cells.cast(pa.float64()).fill_null(np.nan))
        except pa.ArrowInvalid:
            return None

    def _is_dotted_thousands(self) -> bool:
        """Whether all the points could be separating thousands, as in 1.234 and 56.000."""
        if not pa.types.is_string(self._cells.type) or not self._has("."):
            return False
        return all(
            pc.all(pc.match_substring_regex(cells, NUMBER_SHAPES[","]), min_count=0).as_py()
            for cells in (self._text[:100], self._text)  # the first few usually settle it
        )

    def _has(self, character: str) -> bool:
        return bool(pc.any(pc.match_substring(self._text, character)).as_py())

    @cached_property
    def _bare(self) -> pa.Array:
        """The cells with nothing left but a sign, digits and their separators."""
        text = self._text
        for pattern, replacement in (
            (rf"[{SPACES}]*{CURRENCY}[{SPACES}]*|[{SPACES}]*%$|^'", ""),
            (r"^\((.*)\)$|^[−–](.*)$", r"-\1\2"),
            (r"^([\d.,]+)-$", r"-\1"),
            ("^(yes|y|true)$", "1"),
            ("^(no|n|false)$", "0"),
        ):
            text = pc.replace_substring_regex(text, pattern, replacement)
        return text

    @cached_property
    def _fits(self) -> dict[str, NDArray[np.bool_]]:
        return {
            mark: _mask(pc.match_substring_regex(self._bare, shape).fill_null(True))
            for mark, shape in NUMBER_SHAPES.items()
        }

    @cached_property
    def _days(self) -> pa.Array:
        return pc.struct_field(pc.extract_regex(self._text, DATE_SHAPE), "day")

    def _formatted_numbers(self) -> Floats:
        point, comma = self._fits["."], self._fits[","]
        self.refuse(~point & ~comma, "is not a number; correct or empty it")
        rarer = ~point if point.sum() >= comma.sum() else ~comma
        self.refuse(rarer, "has another decimal mark than the rest of its column")
        mark = self.decimal_mark or self._file_mark()
        if mark is None:
            unclear = _mask(pc.match_substring_regex(self._bare, "[.,]"))
            self.refuse(unclear, "may have decimals or thousands; save it without grouping")
        signs = pc.struct_field(pc.extract_regex(self._text, f"(?P<sign>{CURRENCY})"), "sign")
        if len(used := signs.drop_null()):
            self.refuse(_mask(pc.not_equal(signs, used[0])), f"is not in {used[0]} like others")
        digits = pc.replace_substring_regex(self._bare, rf"[^\de+\-{mark or '.'}]", "")
        digits = pc.replace_substring(digits, ",", ".")
        values = np.asarray(digits.cast(pa.float64()).fill_null(np.nan))
        percent = _mask(pc.ends_with(self._text, "%"))
        self.refuse(percent.any() & ~percent & (np.abs(values) > 1), "lacks the % of other rows")
        return np.where(percent, values / 100, values)


def _day_numbers(days: list[str], numeric_formats: list[str]) -> Floats:
    """With one NaN more, which the code -1 of a missing cell picks."""
    return np.array([*(_day_number(day, numeric_formats) for day in days), np.nan])


def _day_number(text: str, numeric_formats: list[str]) -> float:
    spaced = re.sub(r"[-/., ]+", " ", text)
    for form in (*DATE_FORMATS, *numeric_formats):
        try:
            return (datetime.strptime(spaced, form) - datetime(1970, 1, 1)).days
        except ValueError:
            continue
    return np.nan
