"""Client-level differential privacy: rounds by the clock, and what they spend.

One client's data can change nothing but its own term in each round's sum. It takes no slot from
another, ends no round sooner or later, and has no say in any weight. docs/privacy.md has the proof.
"""

import math
import secrets
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from types import ModuleType

from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.layout import Layout, Role, specs_of
from trisafed.common.plugins import require_extra
from trisafed.common.settings import Privacy, Settings
from trisafed.server.rules.claims import Report
from trisafed.server.rules.facts import (
    Fact,
    RoundClosed,
    RoundOpened,
    Task,
    Update,
    Work,
    trained_norm,
)
from trisafed.server.rules.federation import Federation
from trisafed.server.rules.state import State

_MARGIN = 1.001  # norms are summed in float32
_IDS_A_ROUND = 2**32


def _accountant() -> ModuleType:
    require_extra("dp_accounting", "privacy", "differential privacy")
    import dp_accounting

    return dp_accounting  # type: ignore[no-any-return]


@cache
def noise_multiplier(privacy: Privacy) -> float:
    """As given, or the least with which the budget lasts for `privacy.rounds`."""
    once = _accountant().get_sigma_gaussian(privacy.epsilon, privacy.delta)
    return privacy.noise or float(once * math.sqrt(privacy.rounds) * (1 + 1e-9))


@cache
def epsilon_after(rounds: int, privacy: Privacy) -> float:
    """Gaussian rounds compose exactly into one with less noise. No sampling is claimed."""
    if not rounds:
        return 0
    noise = noise_multiplier(privacy) / math.sqrt(rounds)
    return float(_accountant().get_epsilon_gaussian(noise, privacy.delta))


def check_budget(privacy: Privacy) -> None:
    if privacy.epsilon and (first := epsilon_after(1, privacy)) > privacy.epsilon:
        raise TrisaFedError(
            f"with privacy.noise={privacy.noise:g}, one round alone spends ε={first:.3g}"
        )


class PrivateFederation(Federation):
    def __init__(self, settings: Settings, state: State, layout: Layout) -> None:
        super().__init__(settings, state, layout)
        Settings.model_validate(settings.model_dump())  # `model_copy` checks nothing
        self._privacy = settings.privacy
        self._length = settings.schedule.round_seconds or math.inf
        check_budget(self._privacy)
        for spec in specs_of(layout):
            if spec.role is Role.STATISTIC and spec.name.endswith("running_mean"):
                raise TrisaFedError(
                    f"'{spec.name}' is a statistic of the data, which a private run cannot learn;"
                    " use GroupNorm in place of BatchNorm"
                )

    # Whatever a client may say of its data is dropped.

    def arrive(self, name: str, session: str, report: Report, now: float) -> None:
        super().arrive(name, session, Report(), now)

    def report(self, name: str, report: Report) -> None:
        pass

    def as_stored(self, update: Update) -> Update:
        return replace(
            update, examples=1, entropy=None, labels=None, metrics={}, work=Work(), sketch=()
        )

    def check(self, update: Update) -> Task:
        task = super().check(update)
        if not self.state.private_round_is_open:
            raise Refused("no round is open; a private run opens one when a client is connected")
        return task

    def awaiting(self) -> str:
        if self.state.paused_at is not None or self._timer() == math.inf:
            return super().awaiting()
        return f"the end of this round: private rounds take {self._length:g} s each"

    def _caveats(self) -> tuple[str, ...]:
        return ()  # who answered is not to be told

    def _is_spent(self) -> bool:
        return epsilon_after(self.state.private_rounds + 1, self._privacy) > (
            self._privacy.epsilon or 0
        )

    def _limit_reached(self, now: float) -> tuple[str, bool] | None:
        if self._is_spent():
            return (
                f"the privacy budget is spent: ε={self.epsilon():.4g} of {self._privacy.epsilon:g}",
                False,
            )
        return super()._limit_reached(now)

    def epsilon(self) -> float:
        return epsilon_after(self.state.private_rounds, self._privacy)

    # Only connections and the clock open and close rounds. Tasks and updates have no say.

    def _has_open_work(self) -> bool:
        """An open round ends with noise, whether or not anyone answered."""
        return self.state.private_round_is_open

    def _timer(self) -> float:
        return self.state.opened + self._length if self.state.private_round_is_open else math.inf

    def _advance(self, now: float) -> Sequence[Fact]:
        if not self.state.private_round_is_open:
            return [RoundOpened(now)] if self.present else []  # or no budget is spent
        if now >= self._timer() and self.state.began is not None:
            return [self._close("timer", now)]
        # One task and one update a round, whatever became of them.
        names = sorted(self._roster.free - self.state.activated.keys() - self._roster.contributors)
        return self._tasks_for(names, now)

    def _tasks_for(self, names: Sequence[str], now: float) -> list[Task]:
        """Ids from one counter would show each client whether the others had finished."""
        members, first = self.state.members, (self.state.version + 1) * _IDS_A_ROUND
        newcomers = count(len(members))
        numbers = {n: members[n].number if n in members else next(newcomers) for n in names}
        return [self._task(first + number, name, now) for name, number in numbers.items()]

    def _close(self, cause: str, now: float) -> RoundClosed:
        privacy, state = self._privacy, self.state
        closed = self._weighed(cause, now)
        updates = {update.task: update for _, update in state.buffer}
        shares = []
        for share in closed.shares:
            norms = updates[share.task].norms
            norm = _MARGIN * trained_norm(norms)
            shrink = dict.fromkeys(norms, privacy.clip / norm) if norm > privacy.clip else {}
            shares.append(replace(share, weight=1 / (privacy.clients or 1), shrink=shrink))
        return replace(
            closed,
            shares=tuple(shares),
            epsilon=epsilon_after(state.private_rounds + 1, privacy),
            noise=noise_multiplier(privacy) * privacy.clip / (privacy.clients or 1),
            noise_key=secrets.token_hex(32),
        )


def federation_for(
    settings: Settings, state: State, layout: Layout, model_norm: float = 0
) -> Federation:
    if settings.privacy.epsilon:
        return PrivateFederation(settings, state, layout)
    return Federation(settings, state, layout, model_norm)
