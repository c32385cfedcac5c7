"""Settings from a preset, a TOML file, the environment and flags, in rising precedence."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError

from trisafed.common.errors import TrisaFedError
from trisafed.common.plugins import suggestion
from trisafed.common.presets import PRESETS
from trisafed.common.settings import Settings
from trisafed.common.toml import read_toml

_PREFIX = "TRISAFED_"
# Kubernetes sets these in every pod, for each service whose name begins with "trisafed".
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_HOST|SERVICE_PORT\w*|PORT_\d+_\w+)=|\w+_PORT=\w+://")


def load_settings(
    preset: str | None = None,
    config: Path | str | None = None,
    overrides: Mapping[str, object] | None = None,
    defaults: Mapping[str, object] | None = None,
    scenario: Mapping[str, object] | None = None,
) -> Settings:
    """The mappings have keys like "schedule.buffer".

    `defaults` rank below the preset, `scenario` just above it, and `overrides` highest.
    """
    from_file = _read_file(Path(config)) if config else {}
    from_environment = _read_environment()
    named = {**from_file, **from_environment}.get("preset", "trisafed")
    preset = (preset or str(named)).lower()
    require_preset(preset)
    values = {
        **(defaults or {}),
        **PRESETS[preset],
        **(scenario or {}),
        **from_file,
        **from_environment,
    }
    values.pop("preset", None)
    return _validate({**values, **(overrides or {})})


def require_preset(name: str, others: Iterable[str] = ()) -> None:
    if name not in (known := {*PRESETS, *others}):
        raise TrisaFedError(f"unknown preset '{name}'; {suggestion(name, known)}")


def parse_assignments(assignments: Iterable[str]) -> dict[str, object]:
    """The values of `--set section.key=value` flags."""
    values: dict[str, object] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise TrisaFedError(f"--set takes section.key=value, not '{assignment}'")
        values[key.strip().lower()] = text.strip()
    return values


def flatten(sections: Mapping[str, Any]) -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for section, values in sections.items():
        if isinstance(values, Mapping):
            flat |= {f"{section}.{key}": value for key, value in values.items()}
        else:
            flat[section] = values
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    sections: dict[str, dict[str, Any]] = {}
    for key, value in flat.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    return sections


@cache
def _keys() -> frozenset[str]:
    return frozenset(flatten(Settings().model_dump()))


def _parse(value: object) -> object:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _as_meant(key: str, value: object) -> object:
    """pydantic reads numbers and booleans from text. This reads the rest."""
    if not isinstance(value, str):
        return value
    section, _, name = key.partition(".")
    kind = type(getattr(Settings(), section)).model_fields[name].annotation
    if NoneType in get_args(kind) and value.lower() in ("none", "null", ""):
        return None
    if get_origin(kind) is Literal:
        return value.lower()
    return _parse(value) if get_origin(kind) in (tuple, dict) else value


def _read_file(path: Path) -> dict[str, object]:
    return {key.lower(): value for key, value in flatten(read_toml(path)).items()}


def _read_environment() -> dict[str, object]:
    """TRISAFED_SCHEDULE__MIN_CLIENTS is schedule.min_clients."""
    values: dict[str, object] = {}
    for name, text in os.environ.items():
        if name.startswith(_PREFIX) and not _SERVICE_LINK.match(f"{name}={text}"):
            section, _, key = name.removeprefix(_PREFIX).lower().partition("_")
            key = f"{section}.{key.lstrip('_')}".rstrip(".")
            if key not in {*_keys(), "preset"}:
                raise TrisaFedError(f"{name} in the environment: {_unknown(key)}")
            values[key] = text
    return values


def _unknown(key: str) -> str:
    # The right key in the wrong section is nearer than any misspelling.
    namesakes = [known for known in _keys() if known.endswith("." + key.rpartition(".")[2])]
    return f"unknown setting '{key}'; {suggestion(key, namesakes or _keys())}"


def _validate(values: Mapping[str, object]) -> Settings:
    sections: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        fields = sections.setdefault(section, {})
        if key.startswith("optimizer.options."):
            fields["options"] = {**fields.get("options", {}), name.partition(".")[2]: _parse(value)}
        elif key in _keys():
            fields[name] = _as_meant(key, value)
        else:
            raise TrisaFedError(_unknown(key))
    try:
        return Settings.model_validate(sections)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        if len(first["loc"]) > 1:
            message = f"{first['loc'][0]}.{first['loc'][1]} cannot be {first['input']!r}: {message}"
        raise TrisaFedError(message) from None
