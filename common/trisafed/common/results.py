"""The counts and metrics that users' code hands over, as plain numbers."""

from collections.abc import Callable, Mapping
from typing import SupportsFloat, SupportsInt

from numpy import ndarray
from torch import Tensor, nn

from trisafed.common.errors import TrisaFedError
from trisafed.common.protocol import check_metric_names


def plain_metrics(metrics: Mapping[str, SupportsFloat] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise TrisaFedError(f"metrics must be a dict of single numbers, not {metrics!r:.80}")
    plain = {str(key): _plain_number(key, value) for key, value in (metrics or {}).items()}
    check_metric_names(plain)
    return plain


def _plain_number(key: str, value: SupportsFloat) -> float:
    try:
        return float(value.item() if isinstance(value, Tensor | ndarray) else value)
    except (TypeError, ValueError, RuntimeError) as error:
        shape = getattr(value, "shape", None)
        found = f"an array of shape {list(shape)}" if shape else f"{value!r:.80}"
        raise TrisaFedError(
            f"metrics must be single numbers, but '{key}' is {found}; give its mean, or a metric"
            " for each of its values"
        ) from error


def plain_count(examples: SupportsInt) -> int:
    try:
        count = int(examples)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        count = -1
    if not 0 <= count < 2**63 or count != examples:
        raise TrisaFedError(f"the example count must be a whole number from 0, not {examples!r}")
    return count


def score_with(
    evaluate: Callable[[nn.Module], object], model: nn.Module
) -> tuple[int, dict[str, float]]:
    """Calls `evaluate` in eval mode."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        result = evaluate(model)
    finally:
        for module, training in modes:  # the user's loop may set its modes only once
            module.training = training
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TrisaFedError("evaluate must return an example count and a dict of metrics")
    return plain_count(result[0]), plain_metrics(result[1])
