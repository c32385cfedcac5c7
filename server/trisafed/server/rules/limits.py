"""How far a run has come towards its limits of rounds, time and epochs."""

import math

from trisafed.common.settings import Stop
from trisafed.server.rules.state import State

_EARLY_ROUNDS = 100
_MIDDLE, _LAST_ROUND = 0.5, 0.75  # shares of the run


class Limits:
    def __init__(self, stop: Stop, state: State) -> None:
        self._stop, self._state = stop, state

    def time(self) -> float:
        began, seconds = self._state.began, self._stop.seconds
        return math.inf if began is None or seconds is None else began + seconds

    def is_half_counted(self) -> bool:
        """Whether the open round ends past the middle of the rounds or the epochs."""
        return self._counted() > _MIDDLE

    def is_settling(self) -> bool:
        """Early on, anyone's data leads the right way. Later it matters whose counts how much.

        Under Adam, sites pull as hard from near as from far, so a lead is never made up.
        """
        is_late = self._timed() >= _MIDDLE or self._state.version >= _EARLY_ROUNDS
        return is_late or self.is_half_counted() or self._state.is_adaptive

    def has_time_for_a_round(self) -> bool:
        """One that the limit cuts short would leave the last word to the quick clients."""
        ends = self._state.opened + self._state.round_seconds
        return ends <= self.time() or self._timed() < _LAST_ROUND

    def _timed(self) -> float:
        """The share of the time limit that had passed when the round opened."""
        state = self._state
        return (state.opened - (state.began or 0)) / (self._stop.seconds or math.inf)

    def _counted(self) -> float:
        stop, rounds = self._stop, self._state.version + 1
        return max(rounds / (stop.rounds or math.inf), self._epochs() / (stop.epochs or math.inf))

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
