"""The ways of training that are compared, and what each makes of a problem."""

from dataclasses import dataclass, field

import numpy as np

from trisafed.common.configuration import parse_assignments, require_preset
from trisafed.common.errors import TrisaFedError
from trisafed.common.supervised import score
from trisafed.simulator import Problem
from trisafed.simulator.repeatable import generators_kept, seed_all

DEFAULT, RIVALS = "default", ("fedavg", "fedbuff")
FREE_LINKS = {"up_mbit": 1e9, "down_mbit": 1e9, "latency": 0}


@dataclass(frozen=True)
class Method:
    name: str
    preset: str
    overrides: dict[str, object] = field(default_factory=dict)
    is_plain: bool = False
    is_baseline: bool = False
    is_pooled: bool = False

    def scenario(self, benchmark):
        return _pooled(benchmark.scenario) if self.is_pooled else benchmark.scenario

    def settings(self, benchmark):
        if benchmark.validation:
            scoring = {}  # as under `trisafed client`
        else:  # the scores are on test data, and must pick nothing
            scoring = {"evaluation.metric": benchmark.metric.name, "evaluation.deliver": "last"}
        overrides = benchmark.training.settings | scoring | self.overrides
        return self.scenario(benchmark).settings_for(self.preset, overrides=overrides)

    def problem(self, benchmark, seed):
        data, training = benchmark.data(), benchmark.training
        with generators_kept():
            seed_all(seed)
            model = benchmark.model()
        return Problem(
            model,
            data.train,
            benchmark.held_out() if benchmark.validation else data.test,
            training.loop(is_cut=not self._loops_plainly(benchmark)),
            score if benchmark.validation else benchmark.metric.evaluate,
            sites=[np.concatenate(data.sites)] if self.is_pooled else data.sites,
        )

    def _loops_plainly(self, benchmark):
        """With stock values a baseline is what its users get, which is the built-in trainer."""
        return self.is_plain and not (self.is_baseline and benchmark.training.is_stock)


def _pooled(scenario):
    """One site, as fast as all those that may train at once."""
    speed, count = scenario.speed, scenario.devices
    mean = np.mean(speed.examples_per_second / speed.spread ** np.linspace(0, 1, count))
    at_once = scenario.settings.get("schedule", {}).get("concurrency", count)
    total = {"examples_per_second": float(at_once * mean)}
    return scenario.overlaid(
        {"devices": 1, "speed": total, "links": FREE_LINKS, "settings": {}, "attack": None}
    )


METHODS = {
    method.name: method
    for method in [
        Method(DEFAULT, "trisafed"),
        Method("default, plain loop", "trisafed", is_plain=True),
        *(Method(name, name, is_plain=True, is_baseline=True) for name in RIVALS),
        Method("pooled", "fedavg", is_plain=True, is_baseline=True, is_pooled=True),
    ]
}


def parse_method(text):
    """One of METHODS by its name, or `name=preset,section.key=value,...`, with `plain` anywhere."""
    if text in METHODS:
        return METHODS[text]
    name, _, recipe = text.partition("=")
    words = [word.strip() for word in recipe.split(",")]
    preset, *assignments = [word for word in words if word != "plain"] or [""]
    if not (name and preset) or name in METHODS:
        raise TrisaFedError(
            f"a method is one of {list(METHODS)}, or a new name=preset,key=value,...; not '{text}'"
        )
    require_preset(preset)
    return Method(name, preset, parse_assignments(assignments), is_plain="plain" in words)
