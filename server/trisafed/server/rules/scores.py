"""Scores of the model, and gathering one from clients."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from trisafed.server.rules.claims import usable_metrics
from trisafed.server.rules.guard import believed
from trisafed.server.rules.state import State
from trisafed.server.rules.weighting import mean_metrics

_MOST_SITES = 100  # in a larger fleet, a mean hardly depends on who is away


@dataclass(frozen=True)
class Spread:
    deviation: float
    low: float
    high: float
    clients: int = 0  # that gave a usable value


@dataclass(frozen=True)
class Score:
    round: int
    seconds: float  # from the start of training to the close of that round
    source: Literal["server", "clients"]
    examples: int
    metrics: dict[str, float]
    clients: int = 0
    spread: dict[str, Spread] = field(default_factory=dict)
    data_share: float = 0  # of all training data, that the clients who scored hold
    unusable: dict[str, list[str]] = field(default_factory=dict)  # by metric, whose was not finite
    sites: dict[str, tuple[int, dict[str, float]]] = field(default_factory=dict)  # in a small fleet

    @property
    def names(self) -> list[str]:
        """Of all metrics that came."""
        return list(self.metrics | self.unusable)


def on_common_sites(one: Score, other: Score) -> tuple[Score, Score]:
    """A mean rises or falls with whoever is away, so scores compare on the sites in both."""
    common = sorted(one.sites.keys() & other.sites.keys())
    if not common or one.sites.keys() == other.sites.keys():
        return one, other
    first, second = (
        replace(score, metrics=score.metrics | mean_metrics(score.sites[name] for name in common))
        for score in (one, other)
    )
    return first, second


def server_score(
    round_number: int, seconds: float, examples: int, metrics: Mapping[str, float]
) -> Score:
    usable = usable_metrics(metrics)
    unusable = {key: ["the server"] for key in metrics if key not in usable}
    return Score(round_number, seconds, "server", examples, usable, unusable=unusable)


@dataclass
class Survey:
    """Clients scoring one version on their held-out data."""

    round: int
    seconds: float
    deadline: float
    waiting: set[str]
    answers: dict[str, tuple[int, dict[str, float]]] = field(default_factory=dict)
    unusable: dict[str, list[str]] = field(default_factory=dict)

    def answer(self, name: str, examples: int, metrics: Mapping[str, float]) -> None:
        usable = usable_metrics(metrics)
        if name in self.waiting and examples:
            for key in metrics.keys() - usable:
                self.unusable.setdefault(key, []).append(name)
            if usable:
                self.answers[name] = examples, usable
        self.waiting.discard(name)

    def is_over(self, now: float) -> bool:
        return not self.waiting or now >= self.deadline

    def result(self, state: State) -> Score | None:
        if not (self.answers or self.unusable):
            return None
        counts = sorted(examples for examples, _ in self.answers.values()) or [0]
        # Of three or more, the largest count is compared with the rest.
        largest = believed(counts[-1], counts[:-1] if len(counts) > 2 else ())
        answers = [(largest if n == counts[-1] else n, own) for n, own in self.answers.values()]
        means = mean_metrics(answers)
        variances = mean_metrics(
            (examples, {key: (value - means[key]) ** 2 for key, value in metrics.items()})
            for examples, metrics in answers
        )
        values: dict[str, list[float]] = {key: [] for key in means}
        for _, metrics in answers:
            for key, value in metrics.items():
                values[key].append(value)
        members = (member for name, member in state.members.items() if name in self.answers)
        return Score(
            self.round,
            self.seconds,
            "clients",
            sum(examples for examples, _ in answers),
            means,
            len(answers),
            {k: Spread(math.sqrt(variances[k]), min(v), max(v), len(v)) for k, v in values.items()},
            sum(m.examples for m in members if not m.limited) / (state.examples or 1),
            {key: sorted(names) for key, names in sorted(self.unusable.items())},
            dict(zip(self.answers, answers, strict=True)) if len(answers) <= _MOST_SITES else {},
        )
