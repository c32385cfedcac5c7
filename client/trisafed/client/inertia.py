"""How much of a task's change comes from the momentum that the user's optimizer brought along.

The server's own momentum would compound it, and the model would swing ever wider.
"""

import threading
from collections.abc import Sequence
from functools import cache

from torch import Tensor
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook

_USUAL_MOMENTUM = 0.9

_watching = threading.local()


class Inertia:
    """Watches the optimizers that step in this thread, until the next task's takes over."""

    def __init__(self, parameters: Sequence[Tensor] = ()) -> None:
        self._seen: dict[int, tuple[float, int]] = {}  # each one's momentum, and its steps
        self._gradients = 0
        self.is_adaptive = False
        last = [own for own in parameters if own.requires_grad][-1:]
        self._hooks = [
            own.register_hook(unserializable_hook(lambda _: self._count())) for own in last
        ]
        _watching.inertia = self
        _register()

    @property
    def share(self) -> float:
        """Of n steps, the k-th owes momentum^k of itself to earlier tasks.

        A loop that steps by hand may keep a momentum too, and is taken to have the usual one.
        """
        runs = list(self._seen.values()) or [(_USUAL_MOMENTUM, self._gradients)]
        return max((m * (1 - m**n) / (n * (1 - m)) for m, n in runs if n and m < 1), default=0)

    def stop_counting_gradients(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _count(self) -> None:
        self._gradients += 1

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
