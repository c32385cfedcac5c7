"""Dealing a data set's examples out to devices."""

from collections.abc import Sequence

import numpy as np

from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array
from trisafed.simulator.scenario import Partition

_BINS = 10


def classes_of(targets: Array | None, count: int) -> Array:
    """A class number for each example. Amounts are binned, and without labels all are alike."""
    if targets is None or targets.size != count:
        return np.zeros(count, np.int64)
    targets = targets.reshape(count)
    if targets.dtype.kind == "f":
        return np.digitize(targets, np.quantile(targets, np.arange(1, _BINS) / _BINS))
    return targets if targets.dtype.kind in "iu" else np.unique(targets, return_inverse=True)[1]


class Decks:
    """A shuffled deck for each class. No example is dealt twice before its deck runs out."""

    def __init__(self, classes: Array, rng: np.random.Generator) -> None:
        self.labels, self.sizes = np.unique(classes, return_counts=True)
        order = rng.permutation(len(classes))
        by_class = order[np.argsort(classes[order], kind="stable")]
        self._decks = np.split(by_class, np.cumsum(self.sizes)[:-1])
        self._dealt = np.zeros(len(self.labels), np.int64)
        self._rng = rng

    def marking(self, labels: Sequence[int], key: str) -> Array:
        for label in set(labels) - set(self.labels.tolist()):
            raise TrisaFedError(f"{key}: the data has no class {label}")
        return np.isin(self.labels, labels)

    def deal(self, count: int, odds: Array) -> Array:
        """Indices, in the order in which a device gathers them."""
        hand = []
        for deck, number in enumerate(self._rng.multinomial(count, odds / odds.sum())):
            if number:
                places = self._dealt[deck] + np.arange(number)
                hand.append(self._decks[deck].take(places, mode="wrap"))
                self._dealt[deck] += number
        return self._rng.permutation(np.concatenate(hand))


def partition(
    decks: Decks, settings: Partition, is_slow: Array, withheld: Array, rng: np.random.Generator
) -> list[Array]:
    """Each device's examples. `withheld` marks the classes that no device starts with."""
    slow_only = decks.marking(settings.slow_classes, "partition.slow_classes") & ~withheld
    common = np.flatnonzero(~withheld & ~slow_only)
    if len(common) < (1 if settings.kind == "iid" else 2):
        raise TrisaFedError(
            f"partition.kind = '{settings.kind}' needs more classes than the {len(common)} that"
            " this data leaves to share out"
        )
    even = max(1, decks.sizes[~withheld].sum() // len(is_slow))
    low, high = settings.examples or (even, even)
    hands, unheld = [], list(rng.permutation(common))
    for slow in is_slow:
        odds = np.zeros(len(decks.labels))
        match settings.kind:
            case "iid":
                odds[common] = decks.sizes[common] / decks.sizes[common].sum()
            case "dirichlet":
                odds[common] = rng.dirichlet(np.full(len(common), settings.alpha))
            case "classes":
                # Classes that nobody holds yet come first, so that a small fleet has them all.
                count = rng.integers(*settings.classes, endpoint=True)
                held = list(dict.fromkeys([*unheld[:count], *rng.permutation(common)]))[:count]
                odds[held], unheld = 1 / len(held), unheld[count:]
        if slow and slow_only.any():
            odds[slow_only] = 1 / slow_only.sum()  # half of its data
        hands.append(decks.deal(int(rng.integers(low, high, endpoint=True)), odds))
    return hands
