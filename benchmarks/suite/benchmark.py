"""What each of the suite's problems consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps

import numpy as np
import torch

from benchmarks.suite.loops import BuiltIn, OwnLoop
from benchmarks.suite.metrics import Metric
from trisafed.common.data.examples import Examples, select
from trisafed.simulator import Scenario
from trisafed.simulator.repeatable import generators_kept, one_thread, seed_all

TUNING, HELD_OUT = "tuning", "held-out"
DATA_SEED = 1_000_003  # no run's seed, so that no model starts from its data's draws


@dataclass(frozen=True)
class Data:
    train: Examples
    test: Examples
    sites: list[np.ndarray]  # each site's rows of `train`

    @classmethod
    def of(cls, sites, tests=None):
        """From (inputs, targets) pairs. Without `tests`, the training data is what is scored."""
        ends = np.cumsum([len(targets) for _, targets in sites])
        return cls(joined(sites), joined(tests or sites), np.split(np.arange(ends[-1]), ends[:-1]))


@dataclass(frozen=True)
class Benchmark:
    name: str
    description: str
    half: str
    metric: Metric
    scenario: Scenario
    data: Callable[[], Data]
    model: Callable[[], torch.nn.Module]
    training: OwnLoop | BuiltIn
    is_costly: bool = False  # runs take tens of CPU-seconds, so they are made only on request
    validation: int = 0  # test examples that are set aside, as the sites' held-out data

    def held_out(self):
        return self._split_test()[0]

    def test(self):
        return self._split_test()[1]

    def _split_test(self):
        test = self.data().test
        order = torch.randperm(len(test), generator=torch.Generator().manual_seed(DATA_SEED))
        parts = order[: self.validation], order[self.validation :]
        return [select(test, part.sort().values) for part in parts]


def joined(pairs):
    return Examples(*map(torch.cat, zip(*pairs, strict=True)))


def fleet(sites, *, fastest, spread, seconds, at_once=None, scores=3):
    """`fastest` is in examples a second. A run's CPU time is in proportion to it and `seconds`."""
    return Scenario(
        devices=sites,
        seconds=seconds,
        score_every=seconds / scores,
        score_examples=600,
        speed={"examples_per_second": fastest, "spread": spread},
        settings={"schedule": {"concurrency": at_once}} if at_once else {},
    )


def made_once(make):
    """For data and pretrained models, which are the same for every method and seed."""

    @cache
    @wraps(make)
    def cached():
        with generators_kept(), one_thread():
            seed_all(DATA_SEED)
            return make()

    return cached
