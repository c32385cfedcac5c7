"""How far a run has come towards its limits of rounds, time and epochs."""

import math

from trisafed.common.settings import Stop
from trisafed.server.rules.state import State

_EARLY_ROUNDS = 100


class Limits:
    def __init__(self, stop: Stop, state: State) -> None:
        self._stop, self._state = stop, state

    def time(self, share: float = 1) -> float:
        """When this share of the time limit has passed."""
        began, seconds = self._state.began, self._stop.seconds
        return math.inf if began is None or seconds is None else began + share * seconds

    def is_half_counted(self) -> bool:
        """Whether the open round is past the middle of the rounds or the epochs."""
        rounds = (self._state.version + 1) / (self._stop.rounds or math.inf)
        return max(rounds, self._epochs() / (self._stop.epochs or math.inf)) > 0.5

    def is_settling(self) -> bool:
        """Early on, anyone's data leads the right way. Later it matters whose counts how much."""
        state = self._state
        is_half_timed = state.opened >= self.time(0.5)
        return is_half_timed or self.is_half_counted() or state.version >= _EARLY_ROUNDS

    def reached(self, now: float) -> str | None:
        stop, state = self._stop, self._state
        if state.version >= (stop.rounds or math.inf):
            return f"round {stop.rounds} was the last"
        if now >= self.time():
            return f"{stop.seconds:g} seconds have passed"
        # Shares of a pass add up to a hair less than a whole one.
        if not state.buffer and self._epochs() + 1e-9 >= (stop.epochs or math.inf):
            return f"the clients have trained on {stop.epochs:g} times their data"
        return None

    def _epochs(self) -> float:
        return self._state.trained / (self._state.examples or 1)
