"""The baselines, and the search for their learning rates."""

from itertools import product
from statistics import fmean

SEARCH_SEED = 100  # no reported run has it
SEARCH_SECONDS = 200

# Each trains for one epoch like the default, and is scored by its averaged model.
_FAIR = {
    "train.epochs": 1,
    "train.batch_size": 32,
    "averaging.decay": 0.8,
}
_ADAPTIVE = {"optimizer.beta1": 0.5}  # 0.9 is about twice as slow over so few rounds
_GRIDS = {  # the clients' learning rates, the server's, and other settings
    "fedavg": ((0.05, 0.1, 0.2, 0.4), (1, 2), {}),
    "fedyogi": ((0.05, 0.1, 0.2), (0.003, 0.01, 0.03), _ADAPTIVE),
    "fedadam": ((0.05, 0.1, 0.2), (0.003, 0.01, 0.03), _ADAPTIVE),
    "fedbuff": ((0.05, 0.1, 0.2), (0.5, 1, 2), {}),
    "paper": ((0.05, 0.1, 0.2, 0.4), (1, 2), {}),
}
_BEYOND = {  # past the edge on which a grid's best lay
    "fedavg": ((0.2, 3), (0.3, 2)),
    "fedyogi": ((0.2, 0.06), (0.3, 0.03)),
    "fedadam": ((0.2, 0.06), (0.3, 0.03)),
    "fedbuff": ((0.3, 1),),
    "paper": ((0.2, 0.7),),
}
NAMES = list(_GRIDS)


def candidates():
    return {
        f"{name}, lr {client} and {server}": (
            name,
            _FAIR | more | {"train.lr": client, "optimizer.lr": server},
        )
        for name, (clients, servers, more) in _GRIDS.items()
        for client, server in (*product(clients, servers), *_BEYOND[name])
    }


def merit(result):
    """The mean score over the whole search. One seed's time to a target is too noisy to pick by."""
    scores = [point.metrics.get("accuracy", 0) for point in result.curve]
    return fmean(scores or [0]) * result.final.seconds / SEARCH_SECONDS  # it may have diverged


def winners(results):
    """Each rival's preset and settings."""
    grid = candidates()
    ranked = sorted(grid, key=lambda label: merit(results[label][0]))
    best = {grid[label][0]: grid[label] for label in ranked}
    return {name: best[name] for name in NAMES}
