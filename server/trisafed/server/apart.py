"""Building the user's model in a process of its own, which then ends.

Unless it scores the model, a server needs torch only to learn the layout and the first weights.
Left in the server, torch and all that the model imports would be most of its memory.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from trisafed.common.data.schema import Schema
from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Array, Layout, TensorSpec, specs_of
from trisafed.common.settings import Settings
from trisafed.server.origin import LAYOUT


def can_build_apart(settings: Settings) -> bool:
    """With torch loaded already, there would be nothing to save."""
    spec = settings.server.model
    is_code = spec is None or re.fullmatch(r"[\w.]+:[\w.]+", spec) is not None
    return is_code and not settings.evaluation.data and "torch" not in sys.modules


class BuiltApart:
    """The `Origin` of a model given as pkg.mod:build, or of a run that resumes without one."""

    schema: Schema | None = None
    awaits_schema = has_weights_only = False

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._layout: Layout = ()
        self._weights: list[Array] = []

    def summary(self) -> None:
        return None

    def specs(self, known: Sequence[TensorSpec]) -> list[TensorSpec]:
        if self._settings.server.model:
            with tempfile.TemporaryFile(dir=self._settings.server.state) as answer:
                self._ask(answer, with_weights=not known)
        return specs_of(self._layout)

    def lay_out(self, specs: Sequence[TensorSpec]) -> tuple[Layout, list[Array]]:
        return self._layout, self._weights

    def into_evaluator(self) -> None:
        self._weights = []

    def _ask(self, answer: BinaryIO, with_weights: bool) -> None:
        builder = subprocess.run(
            [sys.executable, "-m", __name__, *["--weights"] * with_weights],
            input=self._settings.model_dump_json().encode(),
            stdout=answer,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if builder.returncode:
            spec = self._settings.server.model
            raise TrisaFedError(f"building '{spec}' ended with exit status {builder.returncode}")
        answer.seek(0)
        if isinstance(outcome := json.loads(answer.readline()), str):
            raise TrisaFedError(outcome)
        self._layout = LAYOUT.validate_python(outcome)
        if with_weights:
            self._weights = [np.fromfile(answer, group.dtype, group.size) for group in self._layout]


def _answer(out: BinaryIO, settings: Settings, with_weights: bool) -> None:
    """One line of JSON, which is the layout or an error's message, and then each group's bytes."""
    from trisafed.common.models import build_model
    from trisafed.common.tensors import describe, read_pieces, tensors_by_group
    from trisafed.server.learning.planning import plan_layout

    try:
        module = build_model(settings.server.model or "")
        layout = plan_layout(describe(module), settings.layers)
    except TrisaFedError as error:
        out.write(json.dumps(str(error)).encode())
        return
    out.write(LAYOUT.dump_json(layout) + b"\n")
    groups = zip(layout, tensors_by_group(layout, module.state_dict()), strict=True)
    for group, tensors in groups if with_weights else ():
        out.writelines(values.data for _, values in read_pieces(group, tensors))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with os.fdopen(os.dup(1), "wb") as private_stdout:
        os.dup2(2, 1)  # the user's code may print
        _answer(private_stdout, Settings.model_validate_json(input()), "--weights" in sys.argv)
