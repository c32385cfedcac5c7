"""Each experiment: a scenario, and contenders given as a preset and settings."""

from dataclasses import dataclass

from benchmarks.study import rivals
from trisafed.simulator import Scenario, load_scenario
from trisafed.simulator.trials import Trial

DEFAULT = ("trisafed", {})


@dataclass(frozen=True)
class Experiment:
    scenario: Scenario
    contenders: dict
    seeds: tuple = (0, 1, 2)

    def trials(self):
        last = {"evaluation.deliver": "last"}  # scores on test data must not pick the model
        return {
            name: [
                Trial(
                    self.scenario, self.scenario.settings_for(preset, overrides=last | values), seed
                )
                for seed in self.seeds
            ]
            for name, (preset, values) in self.contenders.items()
        }


def _default_with(changes):
    return {name: ("trisafed", values) for name, values in changes.items()}


def _scenario(name, data, **changes):
    return load_scenario(name).changed(data=data, **changes)


# For each fleet: the seconds of a race to 80%, and those between scores.
RACES = {"default": (40, 1), "hospitals": (30, 1), "phones": (140, 4)}


def search(data, fleet, seconds, contenders):
    scenario = _scenario(
        fleet,
        data["fashion-mnist"],
        score_on="validation",
        seconds=seconds,
        score_every=seconds / 8,
    )
    return Experiment(scenario, rivals.candidates(contenders), (rivals.SEARCH_SEED,))


def race(data, fleet, tuned):
    seconds, score_every = RACES[fleet]
    scenario = _scenario(fleet, data["fashion-mnist"], seconds=seconds, score_every=score_every)
    return Experiment(scenario, {"default": DEFAULT} | tuned)


def against_rivals(data):
    fashion = data["fashion-mnist"]
    long = _scenario("default", fashion, seconds=300)
    yield "default", Experiment(long, {"default": DEFAULT} | rivals.tuned_for_whole_passes())
    yield "search-whole-passes", search(data, "default", 200, rivals.WHOLE_PASSES)


def ablations(data):
    """The parts that need a larger model or fleet than the suite's problems have."""
    fashion = data["fashion-mnist"]
    changes = {
        "default": {},
        "label prior": {"train.label_prior": True},
        "no MLU": {"layers.phase": 1},
        "IWE": {"weighting.information": "entropy"},
    }
    yield "ablation", Experiment(_scenario("default", fashion, seconds=60), _default_with(changes))
    selectors = {name: {"selection.name": name} for name in ("novelty", "random")}
    yield "drift", Experiment(_scenario("drift", fashion, seconds=100), _default_with(selectors))


def central(data):
    """The same model on all of the data in one place, for 15 epochs."""
    alone = Scenario(data=data["fashion-mnist"], devices=1, rounds=15, score_every=60)
    values = {"train.epochs": 1, "train.lr": 0.05, "averaging.decay": 0.8}
    yield "central", Experiment(alone, {"central": ("fedavg", values)})


def paper(data):
    def rows(*names):
        return {name: (name, {}) for name in names}

    full = _scenario("paper", data["fashion-mnist"])
    yield "paper", Experiment(full, rows("paper-ie", "paper-ln", "fedavg"), (0,))
    yield "paper-stored", Experiment(full, rows("paper-stored"), (0,))
    alone = rows("fedprox", "fedasync", "ica", "mlu", "twf", "iwe-ie", "iwe-ln")
    yield "paper-alone", Experiment(full.changed(rounds=150), alone, (0,))
    for name in ("mnist", "cifar10"):  # with the demo's CNN, which is 20 times less work
        short = _scenario(f"paper-{name}", data[name], rounds=80, model="", score_examples=500)
        yield f"paper-{name}", Experiment(short, rows("paper-ie", "fedavg"), (0,))


def basic(data):
    """Both presets as they ship, for the 100 rounds that `basic` is made for."""
    pair = {
        name: (name, {"stop.rounds": 100, "evaluation.every": 2}) for name in ("basic", "fedavg")
    }
    for name in data:
        yield f"basic-{name}", Experiment(_scenario("default", data[name], target=None), pair, (0,))


def attacks(data):
    names = ("median", "trimmed_mean", "multi_krum")
    defences = _default_with(
        {"trisafed": {}} | {name: {"aggregation.name": name} for name in names}
    )
    defences["plain averaging"] = (
        "trisafed",
        {"optimizer.name": "fedavg", "weighting.guard": False},
    )
    clean = _scenario("default", data["fashion-mnist"], seconds=150, score_every=5)
    yield (
        "attack-none",
        Experiment(clean, {n: defences[n] for n in ("trisafed", "multi_krum")}, (0,)),
    )
    for kind in ("sign", "scale", "labels"):
        yield f"attack-{kind}", Experiment(clean.changed(attack={"kind": kind}), defences, (0,))


def privacy(data):
    scenario = _scenario("private", data["fashion-mnist"])
    budgets = {f"ε = {epsilon}": {"privacy.epsilon": epsilon} for epsilon in (1, 3, 8, 1000)}
    yield "privacy", Experiment(scenario, _default_with(budgets), (0,))
