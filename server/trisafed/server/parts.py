"""The built-in parts, under the names that settings give them."""

from collections.abc import Callable
from functools import partial

from trisafed.common.plugins import choose
from trisafed.common.settings import Optimizer, Settings
from trisafed.server.learning import optimizers
from trisafed.server.rules import selectors, weighting

SELECTORS: dict[str, selectors.Selector] = {
    "novelty": selectors.novelty,
    "sre_waiting": selectors.sre_waiting,
    "top_k": selectors.top_k,
    "paper": selectors.paper,
    "random": selectors.at_random,
}

WEIGHERS: dict[str, weighting.Weigher] = {"product": weighting.product}

OPTIMIZERS: dict[str, Callable[[Optimizer], optimizers.Rule]] = {
    "whitened": optimizers.Whitened,
    "fedavg": optimizers.FedAvg,
    "fedadagrad": partial(optimizers.Adaptive, optimizers.adagrad),
    "fedadam": partial(optimizers.Adaptive, optimizers.adam),
    "fedyogi": partial(optimizers.Adaptive, optimizers.yogi),
}


def require_known_parts(settings: Settings) -> None:
    """A run may be founded only when a client comes, who is not the one to hear of a typo."""
    choose("selection.name", settings.selection.name, SELECTORS)
    choose("weighting.name", settings.weighting.name, WEIGHERS)
    choose("optimizer.name", settings.optimizer.name, OPTIMIZERS)
