"""Reading a scenario from a TOML file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trisafed.common.configuration import flatten
from trisafed.common.errors import TrisaFedError
from trisafed.common.plugins import suggestion
from trisafed.common.toml import read_toml
from trisafed.simulator.scenario import Scenario

SHIPPED = {path.stem: path for path in Path(__file__).with_name("scenarios").glob("*.toml")}


def load_scenario(source: str | Path = "default") -> Scenario:
    """A TOML file, or the name of a scenario that ships with the package."""
    path = Path(source) if Path(source).is_file() else SHIPPED.get(str(source).lower())
    if path is None:
        known = [*SHIPPED, *map(str, Path(source).parent.glob("*.toml"))]
        raise TrisaFedError(f"there is no scenario '{source}'; {suggestion(str(source), known)}")
    values = _lower_keys(read_toml(path))
    try:
        scenario = _extending(values)
        _refuse_idle_keys(values, scenario)
        for contender in (None, *scenario.contenders):
            scenario.settings_for(contender)  # a misspelt key should show now
    except TrisaFedError as error:
        raise TrisaFedError(f"{source}: {error}") from error
    return scenario


def _lower_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key.lower(): _lower_keys(value) if isinstance(value, dict) else value
        for key, value in table.items()
    }


def _extending(values: dict[str, Any]) -> Scenario:
    """A table adds to that of the scenario extended, except that contenders replace its own."""
    name = str(values.pop("extends", "")).lower()
    if name and name not in SHIPPED:
        raise TrisaFedError(f"cannot extend '{name}'; {suggestion(name, SHIPPED)}")
    base = load_scenario(SHIPPED[name]) if name else Scenario()
    if isinstance(values.get("settings"), dict):
        values["settings"] = flatten(values["settings"])
    tables = {
        key: inherited | values[key]
        for key, inherited in base.model_dump(exclude={"contenders"}).items()
        if isinstance(inherited, dict) and isinstance(values.get(key), dict)
    }
    return base.overlaid(values | tables)


def _refuse_idle_keys(values: Mapping[str, Any], scenario: Scenario) -> None:
    for key, kind in (("alpha", "dirichlet"), ("classes", "classes")):
        if key in values.get("partition", ()) and scenario.partition.kind != kind:
            raise TrisaFedError(f"partition.{key} needs partition.kind = '{kind}'")
    for key in scenario.settings.keys() & Scenario.model_fields.keys():
        raise TrisaFedError(f"'{key}' belongs at the top of the file, above [settings]")
