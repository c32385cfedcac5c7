"""TWF and IWE: how much an update counts."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from trisafed.common.settings import Weighting

# A round is damped once it is less than half as fresh as usual.
_UNUSUAL = 0.5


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
    # Or fast devices would drown out the classes that only slow ones hold.
    balance = update.absence if settings.balance else 1
    return (
        examples * balance * freshness(update.staleness, settings) * information(update, settings)
    )


def damping(round_freshness: float, usual_freshness: float, settings: Weighting) -> float:
    """What is left of a round's step. Normalising the weights cancels staleness that all share."""
    match settings.damping:
        case "unusual":
            return min(1, round_freshness / (_UNUSUAL * usual_freshness))
        case "always":
            return round_freshness
        case "none":
            return 1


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
