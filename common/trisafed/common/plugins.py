"""Finding the user's own code by `pkg.mod:name`."""

import difflib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from trisafed.common.errors import TrisaFedError

T = TypeVar("T")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of an error message: the nearest known word, or else all of them."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word, choices, n=1) or (
        choices if len(choices) == 1 else []
    )
    return f"did you mean '{nearest[0]}'?" if nearest else f"choose from {', '.join(choices)}"


def load_callable(spec: str) -> Any:
    """Import the function or class `pkg.mod:name`. The current folder is importable."""
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(spec)
    except Exception as error:  # importing runs the user's module, which may raise anything
        raise TrisaFedError(f"cannot load '{spec}': {type(error).__name__}: {error}") from error
    if not callable(found):
        raise TrisaFedError(f"'{spec}' is not a function or class; write it as pkg.mod:name")
    return found


def call(spec: str, *args: object) -> Any:
    """Call the user's factory `pkg.mod:name`."""
    factory = load_callable(spec)
    try:
        return factory(*args)
    except Exception as error:
        raise TrisaFedError(f"'{spec}' failed: {type(error).__name__}: {error}") from error


def choose(setting: str, name: str, built_in: Mapping[str, T]) -> T:
    """The built-in part of that name, or the user's own."""
    if ":" in name:
        return cast(T, load_callable(name))
    if name not in built_in:
        raise TrisaFedError(f"{setting}: '{name}' is unknown; {suggestion(name, built_in)}")
    return built_in[name]


def missing_extra(extra: str, purpose: str) -> TrisaFedError:
    return TrisaFedError(f'{purpose} needs an extra: in a clone, pip install ".[{extra}]"')


def require_extra(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise missing_extra(extra, purpose)
