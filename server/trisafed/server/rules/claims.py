"""Checks on the numbers that clients state about themselves."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from trisafed.common.errors import Refused
from trisafed.common.protocol import check_metric_names
from trisafed.server.rules.facts import Update

MAX_EXAMPLES = 10**12
MAX_SRE = 100  # bits. Smoothed counts of MAX_EXAMPLES stay under 41.
MAX_METRIC_VALUE = 1e100  # weighted sums and squares of such values stay finite


@dataclass(frozen=True)
class Report:
    examples: int | None = None
    sre: float | None = None

    def __post_init__(self) -> None:
        require_between("the example count", self.examples, 0, MAX_EXAMPLES)
        require_between("the SRE", self.sre, 0, MAX_SRE)


def require_between(what: str, value: float | None, low: float, high: float) -> None:
    if value is not None and not low <= value <= high:
        raise Refused(f"{what} is {value}, but must be between {low} and {high:,}")


def check_update(update: Update) -> None:
    require_between("the example count", update.examples, 1, MAX_EXAMPLES)
    require_between("the number of labels", update.labels, 1, 2**31)
    most_bits = math.log2(update.labels or 2**31)
    require_between("the entropy", update.entropy, 0, round(most_bits + 0.001, 3))
    require_between("the number of passes", update.work.passes, 0, 2**31)
    require_between("the inertia", update.work.inertia, 0, 1)
    require_between("the number of steps", update.work.steps, 0, MAX_EXAMPLES)
    require_between("the training time", update.work.seconds, 0, 2**31)
    require_between("the number of distances", len(update.work.distances), 0, 64)


def usable_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    check_metric_names(metrics)
    return {key: value for key, value in metrics.items() if abs(value) <= MAX_METRIC_VALUE}
