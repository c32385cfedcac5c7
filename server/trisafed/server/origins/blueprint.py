"""Where the server's model and its evaluation data come from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from trisafed.common.data.schema import Schema, SiteSummary, agree
from trisafed.common.data.sources import open_source
from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array, Layout, Role, TensorSpec, plain_name
from trisafed.common.model_file import load_model_file
from trisafed.common.models import build_model, needs_schema
from trisafed.common.settings import Settings
from trisafed.common.supervised import Evaluate, score, size_of
from trisafed.common.tensors import describe, dtype_name
from trisafed.server.evaluator import Evaluator
from trisafed.server.learning.planning import plan_layout, read_weights


class Blueprint:
    """The `Origin` of a module, of a built-in that the data sizes, or of weights alone."""

    def __init__(self, settings: Settings, module: nn.Module | None, evaluate: Evaluate | None):
        self._settings, self._module, self._evaluate = settings, module, evaluate
        self._spec = "" if module is not None else settings.server.model or ""
        self._file: dict[str, Tensor] | None = None
        if self._spec.lower().endswith(".safetensors"):
            self._file, self._spec = load_model_file(Path(self._spec))[0], ""
        data, label = settings.evaluation.data, settings.evaluation.label
        self._source = open_source(data, label=label, split="test") if data else None
        if (self._source or evaluate) and module is None and not self._spec:
            raise TrisaFedError("to score a model the server needs its code: --model pkg.mod:build")
        if (self._source or evaluate) and settings.layers.local:
            raise TrisaFedError(
                "the server cannot score a model with layers.local, since those layers never leave"
                " the sites; leave out --eval-data or `evaluate`, and let the clients score it"
            )
        self.schema: Schema | None = None

    @property
    def has_weights_only(self) -> bool:
        return self._file is not None

    @property
    def awaits_schema(self) -> bool:
        return needs_schema(self._spec) and self.schema is None

    def summary(self) -> SiteSummary | None:
        return self._source.summary() if self._source else None

    def specs(self, known: Sequence[TensorSpec]) -> list[TensorSpec]:
        if self.has_weights_only:
            return self._file_specs(known) if known else []
        if self._module is None and self._spec and not self.awaits_schema:
            self._module = build_model(self._spec, self.schema)
        if self._module is None:
            return []
        if not (specs := describe(self._module)):
            raise TrisaFedError("the model has no parameter to train")
        return specs

    def lay_out(self, specs: Sequence[TensorSpec]) -> tuple[Layout, list[Array]]:
        layout = plan_layout(specs, self._settings.layers)
        state = self._named_as(specs) if self._module is None else self._module.state_dict()
        return layout, read_weights(layout, state)

    def _file_specs(self, specs: Sequence[TensorSpec]) -> list[TensorSpec]:
        """What the file holds, with the roles and ties that `specs` give it."""
        state = self._named_as(specs)
        held = [
            replace(spec, shape=tuple(tensor.shape), dtype=dtype_name(tensor))
            for spec in specs
            if (tensor := state.get(spec.name)) is not None
        ]
        known = {plain_name(name) for spec in specs for name in spec.names}
        others = (name for name in self._file or () if plain_name(name) not in known)
        return held + [TensorSpec(name, (), "", Role.FROZEN) for name in others]

    def _named_as(self, specs: Sequence[TensorSpec]) -> dict[str, Tensor]:
        # A file may hold a tied tensor under any of its names, or under all.
        plain = {plain_name(name): tensor for name, tensor in (self._file or {}).items()}
        names = ((spec.name, plain_name(name)) for spec in specs for name in spec.names)
        return {own: plain[name] for own, name in names if name in plain}

    def into_evaluator(self) -> Evaluator | None:
        module, self._module, self._file = self._module, None, None
        if module is None or not (self._evaluate or self._source):
            return None
        if not self._evaluate:
            self._score_on_data(module, limit=2)  # a mismatch should show now, not in an hour
        return Evaluator(module, self._evaluate or self._score_on_data)

    def _score_on_data(
        self, module: nn.Module, limit: int | None = None
    ) -> tuple[int, dict[str, float]]:
        assert self._source
        schema = self.schema
        if schema is None and (summary := self.summary()):
            if limit:
                return 0, {}  # sites may yet agree on other columns and classes
            schema = agree(
                {"server": summary}, self._settings.data.classes, self._settings.data.task
            )
        dataset = self._source.load(schema)
        if not size_of(dataset):
            raise TrisaFedError(f"the evaluation data {self._settings.evaluation.data} is empty")
        if limit:
            dataset = torch.utils.data.Subset(dataset, range(min(limit, size_of(dataset))))
        return score(module, dataset)
