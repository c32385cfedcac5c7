"""The `trisafed server` command as users run it, on the exchange workload's models."""

import os
import re
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.exchange.processes import Tree
from benchmarks.exchange.systems.workload import initial

TRISAFED = [sys.executable, "-m", "trisafed.cli"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


def build(model: str) -> torch.nn.Module:
    return torch.nn.ParameterList(map(torch.from_numpy, initial(model)))


small, large = partial(build, "small"), partial(build, "large")


class Server(Tree):
    """Returns once it serves. It is killed with -9 at the end of the `with` block."""

    def __init__(self, state: Path, model: str, *flags: str) -> None:
        self.state, log = state, state.with_suffix(".log")
        spec = model if ":" in model else f"{__name__}:{model}"
        arguments = ["--model", spec, "--state", state, "--listen", "127.0.0.1:0", *flags]
        began = time.perf_counter()
        super().__init__([*TRISAFED, "server", *arguments], ENVIRONMENT, log)
        while not (found := re.search(r"listening on (\S+)\s", log.read_text())):
            self.require_no_failure()
            time.sleep(0.005)
        self.address, self.seconds_to_serve = found[1], time.perf_counter() - began
