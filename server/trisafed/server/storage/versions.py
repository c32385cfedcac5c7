"""Which earlier snapshots a run keeps, to be rolled back to."""

from collections.abc import Iterable


def thinned(rounds: Iterable[int], most: int) -> list[int]:
    kept = sorted(rounds)
    while len(kept) > most:
        kept.remove(_least_missed(kept))
    return kept


def _least_missed(rounds: list[int]) -> int:
    """The one whose loss leaves the smallest gap for its age, so that gaps widen with age."""
    inner = range(1, len(rounds) - 1)
    at = min(
        inner, key=lambda i: (rounds[i + 1] - rounds[i - 1]) / (rounds[-1] - rounds[i]), default=0
    )
    return rounds[at]
