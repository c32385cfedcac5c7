"""FedOpt: the server's step. The gradient is the clients' mean change, negated.

The built-in rules work on arrays, since making any torch optimizer imports torch's compiler, which
costs a second and about 100 MB.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from trisafed.common.layout import Array, Group
from trisafed.common.settings import Optimizer
from trisafed.server.learning.restart import Restart
from trisafed.server.learning.whitening import whiten

_TRACE = 1e-6  # moves nothing, but keeps the direction for the next round to be compared with


class Step(NamedTuple):
    t: int  # from 1, for each group
    inertia: float = 0  # the share of the gradient that is due to the clients' own momentum
    restarts: bool = False


@dataclass
class GroupState:
    t: int = 0
    moments: dict[str, Array] = field(default_factory=dict)
    restart: Restart = field(default_factory=Restart)


class Rule(Protocol):
    def prepare(self, group: Group, gradient: Array, step: Step, state: GroupState) -> Step:
        """Whatever needs a whole group's gradient at once, in place."""
        return step

    @property
    def moments(self) -> dict[str, float]:
        """What it keeps for each value, and where each starts."""

    def __call__(self, w: Array, g: Array, step: Step, **moments: Array) -> None:
        """In place."""


@dataclass(frozen=True)
class FedAvg(Rule):
    settings: Optimizer

    @property
    def moments(self) -> dict[str, float]:
        return {"m": 0} if self.settings.momentum else {}

    def __call__(self, w: Array, g: Array, step: Step, **moments: Array) -> None:
        if momentum := self.settings.momentum:
            g = self._with_momentum(g, moments["m"], momentum, step)
        lr = self.settings.lr or 1
        w -= g if lr == 1 else lr * g

    def _with_momentum(self, g: Array, m: Array, momentum: float, step: Step) -> Array:
        m *= momentum
        m += g
        return m


class Whitened(FedAvg):
    """The clients' own momentum would compound this step's, so both parts yield to it."""

    def prepare(self, group: Group, gradient: Array, step: Step, state: GroupState) -> Step:
        if "m" in state.moments and state.restart.is_due(gradient, state.moments["m"]):
            return step._replace(restarts=True)
        inertia = 1 - state.restart.boldness * (1 - step.inertia)
        whiten(group, gradient, self.settings.max_gain ** (1 - inertia))
        return step._replace(inertia=inertia)

    def _with_momentum(self, g: Array, m: Array, momentum: float, step: Step) -> Array:
        """Nesterov's. It starts from 0, so a first round that reaches the optimum stays there."""
        if step.restarts:
            np.multiply(g, _TRACE, out=m)
            return g
        m += g
        m *= min(momentum * (1 - step.inertia), 1 - 1 / step.t)
        g += m
        return g


SecondMoment: TypeAlias = Callable[[Array, Array, float], Array]  # its change, from v, g² and β2


def adagrad(v: Array, squared: Array, beta2: float) -> Array:
    return squared


def adam(v: Array, squared: Array, beta2: float) -> Array:
    return np.asarray((1 - beta2) * (squared - v))


def yogi(v: Array, squared: Array, beta2: float) -> Array:
    return np.asarray(-(1 - beta2) * squared * np.sign(v - squared))


@dataclass(frozen=True)
class Adaptive(Rule):
    """w ← w − lr·m̂/(√v̂ + τ)"""

    second_moment: SecondMoment
    settings: Optimizer

    @property
    def moments(self) -> dict[str, float]:
        return {"m": 0, "v": self.settings.tau**2 if self.settings.form == "reddi" else 0}

    def __call__(self, w: Array, g: Array, step: Step, **moments: Array) -> None:
        settings, t, m, v = self.settings, step.t, moments["m"], moments["v"]
        corrected = settings.form == "corrected"
        beta1, beta2 = settings.beta1, settings.beta2
        if beta2 is None:
            beta2 = 0.999 if corrected else 0.99
        m += (1 - beta1) * (g - m)
        v += self.second_moment(v, g * g, beta2)
        m_bias = 1 - beta1**t if corrected else 1
        v_bias = 1 - beta2**t if corrected and self.second_moment is not adagrad else 1
        w -= (settings.lr or 0.01) / m_bias * m / (np.sqrt(v) / math.sqrt(v_bias) + settings.tau)
