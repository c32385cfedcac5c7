"""Scoring flat weights in the user's own module."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array, Layout
from trisafed.common.supervised import Evaluate
from trisafed.common.tensors import tensors_by_group, write_group
from trisafed.server.rules.claims import usable_metrics


@dataclass(frozen=True)
class Evaluator:
    module: nn.Module
    evaluate: Evaluate

    def score(
        self, layout: Layout, weights: Sequence[Array], before_batch: Callable[..., None]
    ) -> tuple[int, dict[str, float]]:
        tensors = tensors_by_group(layout, self.module.state_dict())
        for group, array, targets in zip(layout, weights, tensors, strict=True):
            write_group(group, array, targets)
        scripted = isinstance(self.module, torch.jit.ScriptModule)  # these take no hooks
        with nullcontext() if scripted else self.module.register_forward_pre_hook(before_batch):
            result = self.evaluate(self.module)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TrisaFedError("evaluate must return an example count and a dict of metrics")
        examples, metrics = result
        return int(examples), usable_metrics({key: float(value) for key, value in metrics.items()})
