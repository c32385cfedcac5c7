"""The counts and metrics that users' code hands over, as plain numbers."""

from collections.abc import Mapping
from typing import SupportsFloat, SupportsInt

from torch import Tensor

from trisafed.common.errors import TrisaFedError
from trisafed.common.protocol import check_metric_names


def plain_metrics(metrics: Mapping[str, SupportsFloat] | None) -> dict[str, float]:
    try:
        plain = {
            str(key): float(value.detach() if isinstance(value, Tensor) else value)
            for key, value in (metrics or {}).items()
        }
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise TrisaFedError(f"metrics must be a dict of single numbers: {error}") from error
    check_metric_names(plain)
    return plain


def plain_count(examples: SupportsInt) -> int:
    try:
        count = int(examples)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        count = -1
    if not 0 <= count < 2**63 or count != examples:
        raise TrisaFedError(f"the example count must be a whole number from 0, not {examples!r}")
    return count


def plain_score(result: object) -> tuple[int, dict[str, float]]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TrisaFedError("evaluate must return an example count and a dict of metrics")
    return plain_count(result[0]), plain_metrics(result[1])
