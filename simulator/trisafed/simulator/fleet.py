"""The simulated devices: what each holds by now, and how long it takes over things."""

from collections.abc import Sequence

import numpy as np

from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array
from trisafed.simulator.partition import Decks, partition
from trisafed.simulator.scenario import Scenario


class Fleet:
    """It depends on the scenario and the seed alone, so every preset meets the same fleet."""

    def __init__(
        self, scenario: Scenario, classes: Array, seed: int, sites: Sequence[Array] | None = None
    ) -> None:
        self._scenario, count = scenario, scenario.devices
        if sites and len(sites) != count:
            raise TrisaFedError(f"the problem has {len(sites)} sites for {count} devices")
        rng, self._growth_rng = np.random.default_rng(seed).spawn(2)
        self.names = [f"device-{number + 1:0{len(str(count))}}" for number in range(count)]
        places = rng.permutation(np.linspace(0, 1, count))
        self._rates = scenario.speed.examples_per_second / scenario.speed.spread**places
        self._up, self._down = (
            low * (high / low) ** rng.random(count) * 1e6 / 8
            for low, high in (scenario.links.up_mbit, scenario.links.down_mbit)
        )
        self._shares = rng.uniform(*scenario.growth.start, count)
        decks, drift = Decks(classes, rng), scenario.drift
        withheld = decks.marking(drift.classes if drift else (), "drift.classes")
        is_slow = places >= 1 - scenario.partition.slow_share if count > 1 else places == 0
        self._hands = [
            np.asarray(site)
            for site in sites or partition(decks, scenario.partition, is_slow, withheld, rng)
        ]
        self._sizes = np.array(list(map(len, self._hands)))
        self._held = self._counts()
        self._novelties = {
            device: decks.deal(drift.examples, withheld.astype(float))
            for device in (self._some(drift.share, rng) if drift else ())
            if drift
        }
        self._novel = 0
        self.attackers = set(self._some(scenario.attack.share, rng) if scenario.attack else ())

    def _some(self, share: float, rng: np.random.Generator) -> list[int]:
        chosen = rng.permutation(len(self.names))[: max(1, round(share * len(self.names)))]
        return list(map(int, chosen))

    def _counts(self) -> Array:
        return np.asarray(np.ceil(np.minimum(self._shares, 1) * self._sizes), np.int64)

    def holding(self, device: int) -> Array:
        own = self._hands[device][: self._held[device]]
        if device in self._novelties:
            return np.concatenate([own, self._novelties[device][: self._novel]])
        return own

    @property
    def is_growing(self) -> bool:
        gains = self._scenario.growth.gains
        return bool((self._shares < 1).any()) and any(high for _, high in gains)

    def grow(self) -> list[int]:
        """Each device takes one of the scenario's gains, by lot. Returns those with more data."""
        gains, rng = np.array(self._scenario.growth.gains), self._growth_rng
        self._shares += rng.uniform(*gains[rng.integers(len(gains), size=len(self.names))].T)
        before, self._held = self._held, self._counts()
        return list(map(int, np.flatnonzero(self._held != before)))

    def drift(self, examples: int) -> list[int]:
        """The drifting devices now hold this many examples of the new classes."""
        self._novel = examples
        return list(self._novelties)

    def training_seconds(self, device: int, examples: int, rng: np.random.Generator) -> float:
        return float(examples / self._rates[device] * self._scenario.speed.jitter ** rng.random())

    def download_seconds(self, device: int, size: int) -> float:
        """The task, the request and the model each cross the link."""
        return float(3 * self._scenario.links.latency + size / self._down[device])

    def upload_seconds(self, device: int, size: int) -> float:
        return float(self._scenario.links.latency + size / self._up[device])
