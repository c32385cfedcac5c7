"""What is being learnt: a model, its data, its training loop and its score."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from trisafed.client import trainer
from trisafed.client.task import Task
from trisafed.common.data.examples import Examples, hold_out, targets_of
from trisafed.common.data.schema import Schema
from trisafed.common.data.sources import load_train_and_test
from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array
from trisafed.common.models import DemoCnn, build_model, built_in_for
from trisafed.common.plugins import load_callable
from trisafed.common.settings import Data
from trisafed.common.supervised import score, size_of
from trisafed.simulator.repeatable import seed_all
from trisafed.simulator.scenario import Scenario

Loop: TypeAlias = Callable[[nn.Module, Dataset[Any], Task], Mapping[str, float] | None]
Scorer: TypeAlias = Callable[[Any, Dataset[Any]], tuple[int, Mapping[str, float]]]
Loaded: TypeAlias = tuple[Dataset[Any], Dataset[Any], Schema | None]

_VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Problem:
    module: nn.Module
    train: Dataset[Any]
    test: Dataset[Any]
    loop: Loop = trainer.train
    evaluate: Scorer = score
    schema: Schema | None = None
    sites: Sequence[Array] | None = None  # each device's indices, in place of the partition

    def targets(self) -> Array | None:
        """Of the training data, if its examples are (input, target) pairs."""
        found = targets_of(self.train)
        if found is None and isinstance(first := self.train[0], tuple | list) and len(first) > 1:
            found = [self.train[index][-1] for index in range(size_of(self.train))]
        if isinstance(found, torch.Tensor):
            found = found.cpu().float() if found.dtype is torch.bfloat16 else found.cpu()
        try:
            targets = np.asarray(found)
        except (TypeError, ValueError):  # of several lengths, say
            return None
        return None if targets.dtype == object else targets


def load_data(spec: str, label: str | None, data: Data, score_on: str) -> Loaded:
    seed_all(0)  # a factory may draw its data, which is the same for every seed
    train, test, schema = load_train_and_test(spec, label, data)
    if score_on == "validation":
        train, test = hold_out(train, _VALIDATION_SHARE)
    return train, test, schema


def load_problem(
    scenario: Scenario, data: Data, seed: int, load: Callable[..., Loaded] = load_data
) -> Problem:
    examples, test, schema = loaded = load(scenario.data, scenario.label, data, scenario.score_on)
    if not size_of(examples) or not size_of(test):
        raise TrisaFedError(f"{scenario.data} has too few examples to train on and to score on")
    seed_all(seed)
    torch.cuda.manual_seed_all(seed)  # in case the model is the first to use a GPU
    return Problem(
        build_model(scenario.model, schema) if scenario.model else _usual_model(*loaded),
        examples,
        test,
        load_callable(scenario.loop) if scenario.loop else trainer.train,
        load_callable(scenario.evaluate) if scenario.evaluate else score,
        schema,
    )


def _usual_model(train: Dataset[Any], test: Dataset[Any], schema: Schema | None) -> nn.Module:
    if schema and (schema.columns or schema.channels):
        return build_model(built_in_for(schema), schema)
    if isinstance(train, Examples) and isinstance(test, Examples) and train.are_classified_images:
        channels, height, width = train.inputs.shape[1:]
        classes = int(max(train.targets.max(), test.targets.max())) + 1
        return DemoCnn(channels, height, width, classes)
    raise TrisaFedError("no built-in model fits this data; give one with --model pkg.mod:build")
