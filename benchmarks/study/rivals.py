"""The baselines, and the search for their learning rates."""

from itertools import product
from statistics import fmean

SEARCH_SEED = 100  # no reported run has it

# Each trains for at most one epoch like the default, and is scored by its averaged model.
_FAIR = {"train.epochs": 1, "train.batch_size": 32, "averaging.decay": 0.95}
_ADAPTIVE = {"optimizer.beta1": 0.5}  # 0.9 is about twice as slow over so few rounds
_EQUAL_TIME = {"schedule.equal_time": True, "wire.upload": "float", "wire.download": "float"}

# Each rival's preset, its other settings, and the clients' and the server's learning rates to try.
EQUAL_TIME = {
    "FedAvgM, equal time": (
        "fedavg",
        _EQUAL_TIME | {"optimizer.momentum": 0.7},
        [*product((0.05, 0.1, 0.2), (1, 2)), (0.2, 0.5), (0.3, 1)],
    ),
    "FedAdam, equal time": (
        "fedadam",
        _EQUAL_TIME | _ADAPTIVE,
        [*product((0.05, 0.1, 0.2), (0.01, 0.03)), (0.2, 0.06), (0.3, 0.03)],
    ),
    "FedBuff, equal time": (
        "fedbuff",
        _EQUAL_TIME,
        [*product((0.1, 0.2, 0.3), (1, 2)), (0.2, 0.5)],
    ),
}
WHOLE_PASSES = {
    "FedAvg": ("fedavg", {}, [*product((0.05, 0.1, 0.2, 0.4), (1, 2)), (0.2, 3), (0.3, 2)]),
    "FedBuff": ("fedbuff", {}, [*product((0.05, 0.1, 0.2), (0.5, 1, 2)), (0.3, 1)]),
}
# What the experiment `search-whole-passes` picks. It takes an hour, so it is run only on request.
_WHOLE_PASS_RATES = {"FedAvg": (0.2, 2), "FedBuff": (0.2, 1)}


def _contender(rival, rates):
    preset, values, _ = rival
    return preset, _FAIR | values | {"train.lr": rates[0], "optimizer.lr": rates[1]}


def candidates(rivals):
    return {
        f"{name}: lr {rates[0]} and {rates[1]}": _contender(rival, rates)
        for name, rival in rivals.items()
        for rates in rival[2]
    }


def tuned_for_whole_passes():
    return {name: _contender(WHOLE_PASSES[name], _WHOLE_PASS_RATES[name]) for name in WHOLE_PASSES}


def merit(result, scenario):
    """The mean score over the search's second half. One seed's time to a target is too noisy."""
    late = [p.metrics.get("accuracy", 0) for p in result.curve if p.seconds > scenario.seconds / 2]
    return fmean(late or [0]) * result.final.seconds / scenario.seconds  # it may have diverged


def winners(search, results):
    """Each rival's preset and settings, under its label."""
    ranked = sorted(results, key=lambda label: merit(results[label][0], search.scenario))
    best = {label.partition(":")[0]: label for label in ranked}
    return {label: search.contenders[label] for label in sorted(best.values())}
