"""Scoring flat weights in the user's own module."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from trisafed.common.layout import Array, Layout
from trisafed.common.results import score_with
from trisafed.common.supervised import Evaluate
from trisafed.common.tensors import tensors_by_group, write_group


@dataclass(frozen=True)
class Evaluator:
    module: nn.Module
    evaluate: Evaluate

    def score(
        self, layout: Layout, weights: Sequence[Array], before_batch: Callable[..., None]
    ) -> tuple[int, dict[str, float]]:
        state = self.module.state_dict()
        tensors = tensors_by_group(layout, state)
        for group, array, targets in zip(layout, weights, tensors, strict=True):
            write_group(group, array, targets)
        self.module.load_state_dict(state, strict=False)  # extra state in it is only a copy
        scripted = isinstance(self.module, torch.jit.ScriptModule)  # these take no hooks
        with nullcontext() if scripted else self.module.register_forward_pre_hook(before_batch):
            return score_with(self.evaluate, self.module)
