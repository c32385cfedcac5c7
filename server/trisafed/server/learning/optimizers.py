"""FedOpt: the server's step. The gradient is the clients' mean change, negated."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trisafed.common import settings as config
from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import PIECE_BYTES
from trisafed.common.plugins import choose

# Updates the second moment v in place, from g² and β2.
SecondMoment: TypeAlias = Callable[[Tensor, Tensor, float], Tensor]
Builder: TypeAlias = Callable[[list[Tensor], config.Optimizer], torch.optim.Optimizer]


def _adagrad(v: Tensor, squared: Tensor, beta2: float) -> Tensor:
    return v.add_(squared)


def _adam(v: Tensor, squared: Tensor, beta2: float) -> Tensor:
    return v.lerp_(squared, 1 - beta2)


def _yogi(v: Tensor, squared: Tensor, beta2: float) -> Tensor:
    return v.addcmul_(squared, torch.sign(v - squared), value=-(1 - beta2))


class FedOpt(torch.optim.Optimizer):
    """w ← w − lr·m̂/(√v̂ + τ), on flat parameters."""

    def __init__(
        self, params: Iterable[Tensor], settings: config.Optimizer, second_moment: SecondMoment
    ) -> None:
        super().__init__(params, {"lr": settings.lr or 0.01})
        self._second_moment = second_moment
        self._corrected = settings.form == "corrected"
        self._beta1, self._tau = settings.beta1, settings.tau
        standard_beta2 = 0.999 if self._corrected else 0.99
        self._beta2 = standard_beta2 if settings.beta2 is None else settings.beta2

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for w in group["params"]:
                if w.grad is not None:
                    self._step(w, w.grad, group["lr"])

    def _step(self, weights: Tensor, gradient: Tensor, lr: float) -> None:
        state = self.state[weights]
        if not state:
            start = 0 if self._corrected else self._tau**2
            state.update(step=0, m=torch.zeros_like(weights), v=torch.full_like(weights, start))
        state["step"] += 1
        m_bias = v_bias = 1.0
        if self._corrected:
            m_bias = 1 - self._beta1 ** state["step"]
            if self._second_moment is not _adagrad:
                v_bias = 1 - self._beta2 ** state["step"]
        whole = (weights, gradient, state["m"], state["v"])
        for w, g, m, v in zip(*(tensor.split(PIECE_BYTES // 16) for tensor in whole), strict=True):
            m.lerp_(g, 1 - self._beta1)
            self._second_moment(v, g * g, self._beta2)
            w.addcdiv_(m, v.sqrt().div_(math.sqrt(v_bias)).add_(self._tau), value=-lr / m_bias)


def _fedavg(params: list[Tensor], settings: config.Optimizer) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr=settings.lr or 1, momentum=settings.momentum)


# These treat every value alike, so they can step a whole group as one tensor.
OPTIMIZERS: dict[str, Builder] = {
    "fedavg": _fedavg,
    "fedadagrad": partial(FedOpt, second_moment=_adagrad),
    "fedadam": partial(FedOpt, second_moment=_adam),
    "fedyogi": partial(FedOpt, second_moment=_yogi),
}


def build_optimizer(params: list[Tensor], settings: config.Optimizer) -> torch.optim.Optimizer:
    found = choose("optimizer.name", settings.name, OPTIMIZERS)
    if settings.name in OPTIMIZERS:
        if settings.options:
            raise TrisaFedError("optimizer.options is for optimizers named as pkg.mod:name")
        return found(params, settings)
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise TrisaFedError(f"optimizer.name: '{settings.name}' is not a torch.optim.Optimizer")
    options: dict[str, Any] = ({"lr": settings.lr} if settings.lr else {}) | settings.options
    try:
        # A step that cannot work must fail now, and not after updates have been accepted.
        trial = [torch.ones([2] * param.dim(), dtype=param.dtype) for param in params]
        for param in trial:
            param.grad = torch.ones_like(param)
        found(trial, **options).step()
        optimizer: torch.optim.Optimizer = found(params, **options)
    except Exception as error:
        raise TrisaFedError(f"optimizer '{settings.name}' cannot be used: {error}") from error
    return optimizer
