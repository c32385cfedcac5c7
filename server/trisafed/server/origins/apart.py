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
import threading
from collections.abc import Sequence
from typing import IO

import numpy as np

from trisafed.common.data.schema import Schema
from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import LAYOUT, Array, Layout, TensorSpec, specs_of
from trisafed.common.settings import Layers, Settings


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

    def _ask(self, answer: IO[bytes], with_weights: bool) -> None:
        spec, layers = self._settings.server.model or "", self._settings.layers.model_dump_json()
        builder = subprocess.run(
            # Without -P, a file of the current folder could stand in for a standard module.
            [sys.executable, "-P", "-m", __name__, spec, layers, *["--weights"] * with_weights],
            stdout=answer,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        if builder.returncode == -signal.SIGINT:
            raise KeyboardInterrupt
        answer.seek(0)
        if builder.returncode or not (line := answer.readline()):
            raise TrisaFedError(f"building '{spec}' ended with exit status {builder.returncode}")
        if isinstance(outcome := json.loads(line), str):
            raise TrisaFedError(outcome)
        self._layout = LAYOUT.validate_python(outcome)
        if with_weights:
            self._weights = [np.fromfile(answer, group.dtype, group.size) for group in self._layout]


def _answer(out: IO[bytes], spec: str, layers: Layers, with_weights: bool) -> None:
    """One line of JSON, which is the layout or an error's message, and then each group's bytes."""
    from trisafed.common.models import build_model
    from trisafed.common.tensors import describe, read_pieces, tensors_by_group
    from trisafed.server.learning.planning import plan_layout

    try:
        module = build_model(spec)
        layout = plan_layout(describe(module), layers)
    except TrisaFedError as error:
        out.write(json.dumps(str(error)).encode())
        return
    out.write(LAYOUT.dump_json(layout) + b"\n")
    groups = zip(layout, tensors_by_group(layout, module.state_dict()), strict=True)
    for group, tensors in groups if with_weights else ():
        out.writelines(values.data for _, values in read_pieces(group, tensors))


def _main(spec: str, layers: str, *flags: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        with os.fdopen(os.dup(1), "wb") as private_stdout:
            os.dup2(2, 1)  # the user's code may print
            _answer(private_stdout, spec, Layers.model_validate_json(layers), "--weights" in flags)
    except OSError as error:
        sys.exit(f"cannot write to the state folder: {error}")
    if threading.active_count() > 1:  # Python would wait for what the user's code has left running
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
