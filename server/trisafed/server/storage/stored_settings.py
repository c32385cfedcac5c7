"""A run keeps the settings that it began with, even where the defaults have changed since."""

from typing import Any

from trisafed.common.configuration import flatten, nest
from trisafed.common.errors import TrisaFedError
from trisafed.common.settings import Settings
from trisafed.server.storage.database import Database

_FREE_TO_CHANGE = (
    "server.",
    "stop.",
    "evaluation.",
    "limits.",
    "observe.",
    "schedule.min_clients",
    "schedule.quorum",
)
# Format 1 did not store its defaults. These differ from today's, or had no setting yet.
_FORMAT_1 = {
    "selection.name": "sre_waiting",
    "layers.phase": 3,
    "layers.choose": "rounds",
    "layers.warmup": 100,
    "weighting.balance": False,
    "optimizer.name": "fedavg",
}


def _values(settings: Settings) -> dict[str, Any]:
    return flatten(settings.model_dump(mode="json"))


def _founding_defaults(database: Database) -> dict[str, Any]:
    return _values(Settings()) | dict(database.get("defaults") or _FORMAT_1)


def stored_settings(database: Database) -> Settings:
    values = _founding_defaults(database) | flatten(database.get("settings"))
    return Settings.model_validate(nest(values))


def settings_to_go_on_with(database: Database, settings: Settings) -> Settings:
    """Refuses those that would change how a stored run learns."""
    if database.get("snapshot") is None:
        return settings
    stored, defaults = _values(stored_settings(database)), _founding_defaults(database)
    given = flatten(settings.model_dump(exclude_unset=True))
    values, differences = _values(settings), []
    for key, value in values.items():
        if value == stored[key] or key.startswith(_FREE_TO_CHANGE):
            continue
        if key in given or stored[key] != defaults[key]:
            differences.append(f"{key} was {stored[key]!r} and is now {value!r}")
        values[key] = stored[key]
    if differences:
        raise TrisaFedError(
            f"{settings.server.state} holds a run with other settings: {'; '.join(differences)}."
            " Give the same settings to resume it, or another --state for a new run"
        )
    return Settings.model_validate(nest(values))


def store_settings(database: Database, settings: Settings) -> None:
    if database.get("snapshot") is None:
        database.set("defaults", _values(Settings()))
    database.set("settings", settings.model_dump(mode="json"))
