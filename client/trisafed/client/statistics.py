"""What a device knows about its labels, and the few numbers that it tells of them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from trisafed.common.data.examples import NO_LABEL
from trisafed.common.layout import Array
from trisafed.common.proto import federation_pb2 as pb

_MOST_CLASSES_AS_FLOATS = 20
_NOTABLE_CHANGE = 1 / 16  # of a site's labels


@dataclass(frozen=True)
class Census:
    examples: int | None = None
    counts: dict[str, int] | None = None  # None without categories, as in regression

    @classmethod
    def of(cls, labels: Iterable[Any]) -> Self:
        """`labels` has an entry for each example: a class, several of them, or an amount."""
        if isinstance(labels, torch.Tensor):
            labels = labels.detach().cpu()
            labels = (labels.double() if labels.is_floating_point() else labels).numpy()
        if not isinstance(labels, np.ndarray):
            rows = [row.tolist() if hasattr(row, "tolist") else row for row in labels]
            if not all(isinstance(row, int | float) for row in rows):
                return cls._of_rows(rows)
            labels = np.array(rows)
        if labels.dtype.kind not in "biuf":
            return cls._of_rows(labels.tolist())
        return cls(len(labels), _count_numbers(labels))

    @classmethod
    def _of_rows(cls, rows: list[Any]) -> Self:
        several = (list, tuple, set)
        if all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
            table = np.array(rows)
            if table.dtype.kind in "biuf":
                return cls(len(rows), _count_numbers(table))
        flat = (label for row in rows for label in (row if isinstance(row, several) else [row]))
        counts = Counter(map(str, flat))
        del counts[str(NO_LABEL)]
        return cls(len(rows), dict(counts) or None)

    # Exact values are not told: with two classes, they would give the label counts away.

    @property
    def entropy(self) -> float | None:
        """To a quarter of a bit."""
        if not self.counts:
            return None
        return min(round(4 * label_entropy(self.counts)) / 4, math.log2(len(self.counts)))

    def sre(self, trained_on: "Census | None", form: str) -> float | None:
        """How far the data has moved since it was trained on. None if never."""
        if trained_on is None:
            return None
        if self.counts and trained_on.counts:
            bits = self_relative_entropy(self.counts, trained_on.counts, form)
            # A finer value, or one that a single example can raise, would tell each new label.
            fewest = min(sum(census.values()) for census in (self.counts, trained_on.counts))
            return 0 if bits < 1 / fewest else 2.0 ** round(math.log2(bits))
        if self.examples and trained_on.examples:
            return 1 - min(self.examples, trained_on.examples) / max(
                self.examples, trained_on.examples
            )
        return 0


class Reporter:
    """Reports for data that may change by one example at a time.

    The very example at which the SRE took a step would pin the label counts down. So the SRE is
    worked out anew only after a notable change.
    """

    def __init__(self, form: str) -> None:
        self._form = form
        self._trained_on: Census | None = None
        self._counted: Census | None = None

    def report(self, census: Census, trained_on: Census | None) -> pb.Report:
        if trained_on != self._trained_on:
            self._trained_on = self._counted = trained_on
        if self._counted is None or _differs_notably(census, self._counted):
            self._counted = census
        return pb.Report(examples=census.examples, sre=self._counted.sre(trained_on, self._form))


def _differs_notably(now: Census, then: Census) -> bool:
    if not (now.counts and then.counts):
        return True
    labels = now.counts | then.counts
    change = sum(abs(now.counts.get(label, 0) - then.counts.get(label, 0)) for label in labels)
    return change >= _NOTABLE_CHANGE * sum(then.counts.values())


def label_entropy(counts: dict[str, int]) -> float:
    """IE, in bits."""
    total = sum(counts.values())
    return sum(count / total * math.log2(total / count) for count in counts.values())


def self_relative_entropy(now: dict[str, int], then: dict[str, int], form: str) -> float:
    labels = [*(now | then)]
    if form == "paper":
        p, q = _shares(now, labels, 0), _shares(then, labels, 0)
        return max(0, float(np.sum(p * np.log2((p + 1) / (q + 1)))))
    p, q = _shares(now, labels, 1), _shares(then, labels, 1)
    return float(np.sum((p - q) * np.log2(p / q)) / 2)


def _shares(counts: dict[str, int], labels: list[str], smoothing: int) -> Array:
    smoothed = np.array([counts.get(label, 0) + smoothing for label in labels], np.float64)
    shares: Array = smoothed / smoothed.sum()
    return shares


def _count_numbers(labels: Array) -> dict[str, int] | None:
    values, counts = np.unique(labels, return_counts=True)
    if labels.dtype.kind == "f":
        whole = np.isfinite(values).all() and (values == values.round()).all()
        if not whole or len(values) > _MOST_CLASSES_AS_FLOATS:
            return None
    if labels.ndim == 2 and labels.shape[1] > 1 and set(values.tolist()) <= {0, 1}:
        values, counts = np.arange(labels.shape[1]), np.count_nonzero(labels, axis=0)  # one-hot
    pairs = zip(values.tolist(), counts.tolist(), strict=True)
    return {str(int(value)): n for value, n in pairs if n and value != NO_LABEL} or None
