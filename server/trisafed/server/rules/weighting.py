"""TWF and IWE: how much an update counts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from trisafed.common.settings import Weighting
from trisafed.server.rules.facts import Work


@dataclass(frozen=True)
class Contribution:
    client: str
    examples: int
    staleness: int
    entropy: float
    labels: float
    metrics: Mapping[str, float]
    absence: int = 1  # rounds since this client's last update


Weigher: TypeAlias = Callable[[Contribution, Weighting], float]


def freshness(staleness: int, settings: Weighting) -> float:
    """TW. It never underflows to zero, so that a round always has some weight."""
    match settings.freshness:
        case "exponential":
            return max(settings.alpha**staleness, 1e-200)
        case "polynomial":
            return float((1 + staleness) ** -0.5)
        case "none":
            return 1


def information(update: Contribution, settings: Weighting) -> float:
    """IW."""
    match settings.information:
        case "entropy":
            return max(update.entropy, settings.entropy_floor)
        case "labels":
            return update.labels
        case "none":
            return 1


def product(update: Contribution, settings: Weighting) -> float:
    examples = update.examples if settings.examples else 1
    return examples * freshness(update.staleness, settings) * information(update, settings)


def step_factors(works: Sequence[Work]) -> list[float]:
    """Keeps a client's speed from deciding how much its data counts.

    A client that took more steps moved further, though seldom in proportion. Its weight is lowered
    by the share of its way that it had made after the round's fewest steps.
    """
    fewest = min((work.steps for work in works if work.steps), default=0)
    return [_share_of_way(work, fewest) if work.steps > fewest else 1 for work in works]


def _share_of_way(work: Work, steps: int) -> float:
    in_proportion = steps / work.steps
    if not (work.distances and work.distances[-1]):
        return in_proportion
    measured_at = [*(2**power for power in range(len(work.distances) - 1)), work.steps]
    share = np.interp(steps, measured_at, work.distances) / work.distances[-1]
    # A loop that warms up, or gathers gradients, may not have moved at all by then.
    return float(np.clip(share, in_proportion, 1))


def mean_metrics(reports: Iterable[tuple[int, Mapping[str, float]]]) -> dict[str, float]:
    """Each metric's mean, weighted by examples, over those that report it."""
    weighted: dict[str, list[tuple[int, float]]] = {}
    for examples, metrics in reports:
        for key, value in metrics.items():
            weighted.setdefault(key, []).append((examples, value))
    means = {}
    for key, pairs in sorted(weighted.items()):
        total = sum(examples for examples, _ in pairs)
        means[key] = sum(examples * value for examples, value in pairs) / total
    return means
