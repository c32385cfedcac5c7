"""How much of a task's change comes from the momentum that the user's optimizer brought along.

The server's own momentum would compound it, and the model would swing ever wider.
"""

import threading
from functools import cache

from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_watching = threading.local()


class Inertia:
    """Watches the optimizers that step in this thread, until the next task's takes over."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[float, int]] = {}  # each one's momentum, and its steps
        self.is_adaptive = False
        _watching.inertia = self
        _register()

    @property
    def share(self) -> float:
        """Of n steps, the k-th owes momentum^k of itself to earlier tasks."""
        shares = (
            m * (1 - m**steps) / (steps * (1 - m)) for m, steps in self._seen.values() if m < 1
        )
        return max(shares, default=0)

    def steps(self) -> int:
        return sum(steps for _, steps in self._seen.values())

    def note(self, optimizer: Optimizer) -> None:
        momentum, steps = self._seen.get(id(optimizer)) or (_momentum_held(optimizer), 0)
        self._seen[id(optimizer)] = momentum, steps + 1
        self.is_adaptive |= not isinstance(optimizer, SGD)


def _momentum_held(optimizer: Optimizer) -> float:
    if not optimizer.state:
        return 0
    groups = optimizer.param_groups
    return max(float(g.get("momentum") or g.get("betas", (0,))[0]) for g in groups)


@cache
def _register() -> None:
    """Once, since torch's list of hooks must not change while another thread steps."""

    def note(optimizer: Optimizer, *_: object) -> None:
        if inertia := getattr(_watching, "inertia", None):
            inertia.note(optimizer)

    register_optimizer_step_pre_hook(note)
