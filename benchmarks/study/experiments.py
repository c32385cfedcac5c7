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
        return {
            name: [
                Trial(self.scenario, self.scenario.settings_for(preset, overrides=values), seed)
                for seed in self.seeds
            ]
            for name, (preset, values) in self.contenders.items()
        }


def _default_with(changes):
    return {name: ("trisafed", values) for name, values in changes.items()}


def _scenario(name, data, **changes):
    return load_scenario(name).changed(data=data, **changes)


def search(data):
    scenario = _scenario(
        "default",
        data["fashion-mnist"],
        score_on="validation",
        seconds=rivals.SEARCH_SECONDS,
        score_every=10,
    )
    return Experiment(scenario, rivals.candidates(), (rivals.SEARCH_SEED,))


def against_rivals(data, tuned):
    fashion, field = data["fashion-mnist"], {"trisafed": DEFAULT} | tuned
    plain = ("fedavg", tuned["fedavg"][1] | {"averaging.decay": 0})
    yield (
        "default",
        Experiment(
            _scenario("default", fashion, seconds=300),
            field
            | _default_with({"trisafed, unchanged loop": {"train.label_prior": False}})
            | {"plain fedavg": plain},
        ),
    )
    yield "hospitals", Experiment(_scenario("hospitals", fashion), field)
    yield "phones", Experiment(_scenario("phones", fashion), field)
    yield "mnist", Experiment(_scenario("default", data["mnist"], seconds=150, target=0.95), field)
    for devices in (2, 8):
        even = Scenario(
            data=fashion,
            devices=devices,
            seconds=40,
            target=0.8,
            score_every=2,
            partition={"examples": 1000},
        )
        yield f"iid-{devices}", Experiment(even, {"trisafed": DEFAULT, "fedavg": tuned["fedavg"]})


def ablations(data):
    fashion = data["fashion-mnist"]
    unbalanced = {"no balance": {"weighting.balance": False}}
    changes = {
        "trisafed": {},
        "plain server step": {"optimizer.name": "fedavg"},
        "no pacing": {"optimizer.pace_stale": False},
        "no averaged model": {"averaging.decay": 0},
        "no label prior": {"train.label_prior": False},
        **unbalanced,
        "no TWF or IWE": {"weighting.freshness": "none", "weighting.information": "none"},
        "random selection": {"selection.name": "random"},
        "no MLU": {"layers.phase": 1},
        "MLU by rounds": {"layers.choose": "rounds"},
        "int4 downloads": {"wire.download": "int4"},
        "24 slots": {"schedule.concurrency": 24},
        "24 slots, buffer 8": {"schedule.concurrency": 24, "schedule.buffer": 8},
    }
    yield "ablation", Experiment(_scenario("default", fashion, seconds=120), _default_with(changes))
    mlp = _scenario("default", fashion, model="benchmarks.study.models:deep_mlp", seconds=120)
    choices = {name: changes[name] for name in ("trisafed", "MLU by rounds", "no MLU")}
    yield "layers", Experiment(mlp, _default_with(choices))
    ten = _scenario("slow-classes", fashion, devices=10, seconds=200)
    yield "slow-classes", Experiment(ten, _default_with({"trisafed": {}} | unbalanced))
    selectors = {
        name: {"selection.name": name} for name in ("novelty", "sre_waiting", "top_k", "random")
    }
    yield "drift", Experiment(_scenario("drift", fashion), _default_with(selectors))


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
    yield "paper-default", Experiment(full, rows("trisafed"))
    alone = rows("fedprox", "fedasync", "ica", "mlu", "twf", "iwe-ie", "iwe-ln")
    yield "paper-alone", Experiment(full.changed(rounds=150), alone, (0,))
    for name in ("mnist", "cifar10"):  # with the demo's CNN, which is 20 times less work
        short = _scenario(f"paper-{name}", data[name], rounds=80, model="", score_examples=500)
        yield f"paper-{name}", Experiment(short, rows("paper-ie", "fedavg", "trisafed"), (0,))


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
