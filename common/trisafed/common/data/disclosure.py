"""All that a site says about the values that it holds. The privacy rules are here."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from trisafed.common.data.schema import (
    FEW_CLASSES,
    MAX_CATEGORIES,
    MAX_CLASSES,
    MAX_NAME,
    MAX_NUMBER,
    Column,
    Kind,
    tidy,
    value_key,
)
from trisafed.common.errors import TrisaFedError

ROWS_FOR_MAGNITUDE = 3
ROWS_FOR_SCALE = 10
ROWS_FOR_VALUE = 5
ROWS_FOR_FREE_TEXT = 30


def describe_numbers(name: str, values: NDArray[np.float64], kind: Kind = "number") -> Column:
    values = values[~np.isnan(values)]
    if len(values) < ROWS_FOR_MAGNITUDE:
        return Column(name=name, kind=kind)
    # The extremes are pulled in first, so that no outlier shows through a mean.
    cut = max(1, len(values) // 1000)
    low, high = np.partition(values, [cut, -1 - cut])[[cut, -1 - cut]]
    values = values.clip(low, high)
    if len(values) >= ROWS_FOR_SCALE and low < high:
        scale = _nearest_power(2, values.std())
        centre = np.clip(round(values.mean() / scale) * scale, -MAX_NUMBER, MAX_NUMBER)
        return Column(name=name, kind=kind, centre=centre, scale=scale)
    size = np.abs(values).mean()
    return Column(name=name, kind=kind, scale=_nearest_power(10, size) if size else 0, rough=True)


def describe_words(name: str, counts: Mapping[str, int]) -> Column:
    """A category with its common values, or else text (names, notes), of which nothing is said."""
    common = sorted(value for value, count in counts.items() if count >= ROWS_FOR_VALUE)
    rows = sum(counts.values())
    mostly_rare = 2 * sum(counts[value] for value in common) < rows
    if len(common) > MAX_CATEGORIES or mostly_rare:
        is_text = rows >= ROWS_FOR_FREE_TEXT and 2 * len(counts) > rows
        return Column(name=name, kind="text" if is_text else "category")
    return Column(name=name, kind="category", categories=[v for v in common if len(v) <= MAX_NAME])


def describe_labels(
    name: str, labels: NDArray[np.float64] | Counter[str]
) -> tuple[Column, list[str]]:
    """The label column, and its classes if it could hold classes."""
    if not len(labels):
        return Column(name=name), []
    if isinstance(labels, Counter):
        spellings = {
            value_key(label): tidy(label) for label in sorted(labels, key=labels.__getitem__)
        }
        distinct, rows = len(spellings), labels.total()
        if distinct > MAX_CLASSES or (rows >= ROWS_FOR_FREE_TEXT and distinct > 0.9 * rows):
            raise TrisaFedError(
                f"the label '{name}' has {distinct} different values in {rows} examples; classes "
                f"must repeat, and there can be at most {MAX_CLASSES}"
            )
        return Column(name=name, kind="category"), sorted(spellings.values())
    values = np.unique(labels)
    # Whole numbers that are large and rare are amounts, each of which belongs to one row.
    repeat = len(values) <= min(MAX_CLASSES, len(labels) // ROWS_FOR_VALUE)
    are_classes = (values % 1 == 0).all() and (repeat or np.abs(values).max() < FEW_CLASSES)
    return describe_numbers(name, labels), [str(int(v)) for v in values] if are_classes else []


def describe_range(extremes: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """Round values that enclose the darkest and brightest pixels of nine images in ten."""
    lows, highs = map(sorted, zip(*extremes, strict=True))
    odd = len(extremes) // 10
    low, high = lows[odd], highs[-1 - odd]
    if not (span := high - low or abs(high)):
        return 0, 0
    step = 2.0 ** math.ceil(math.log2(max(span, 1 / MAX_NUMBER)))
    black = math.floor(low / step) * step
    return black, max(math.ceil(high / step) * step, black + step)


def _nearest_power(base: float, size: float) -> float:
    return min(math.pow(base, round(math.log(max(size, 1 / MAX_NUMBER), base))), MAX_NUMBER)
