"""A name for a run that changes with anything that decides its result."""

import hashlib
import inspect
import json
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import torch

from trisafed.common.plugins import load_callable
from trisafed.common.settings import Settings
from trisafed.simulator.scenario import Scenario

_OWN_PACKAGES = ("common", "client", "server", "simulator")


def fingerprint(scenario: Scenario, settings: Settings, seed: int, device: str) -> str:
    data = Path(scenario.data).expanduser()
    files = [path for path in sorted([data, *data.rglob("*")]) if path.is_file()]
    names = [scenario.model, scenario.loop, scenario.evaluate, None if files else scenario.data]
    names += [settings.selection.name, settings.weighting.name, settings.optimizer.name]
    deciding = [
        scenario.model_dump(exclude={"settings", "contenders", "target", "target_metric"}),
        settings.model_dump(mode="json"),
        [seed, device, torch.__version__, np.__version__, _own_source()],
        [_users_source(name) for name in names if name and ":" in name],
        [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files],
    ]
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:24]


@cache
def _own_source() -> str:
    """The version number would miss a checkout's changes."""
    folders = [Path(import_module(f"trisafed.{name}").__path__[0]) for name in _OWN_PACKAGES]
    return _digest([path for folder in folders for path in sorted(folder.rglob("*.py"))])


def _users_source(spec: str) -> str:
    """Of the module that `pkg.mod:name` names, and of the one from which that has the name."""
    modules = [inspect.getmodule(load_callable(spec)), sys.modules[spec.partition(":")[0]]]
    return _digest([Path(file) for own in modules if (file := getattr(own, "__file__", None))])


def _digest(paths: list[Path]) -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
