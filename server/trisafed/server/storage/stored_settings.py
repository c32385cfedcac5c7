"""A run keeps the settings that its user chose. Those left at their defaults follow the release."""

from typing import Any

from trisafed.common.configuration import flatten, nest
from trisafed.common.errors import TrisaFedError
from trisafed.common.settings import Settings
from trisafed.server.storage.database import Database
from trisafed.server.storage.migration import FORMAT_1_DEFAULTS, upgraded_settings

_FREE_TO_CHANGE = (
    "server.",
    "stop.",
    "evaluation.",
    "limits.",
    "observe.",
    "schedule.min_clients",
    "schedule.quorum",
)


def _values(settings: Settings) -> dict[str, Any]:
    return flatten(settings.model_dump(mode="json"))


def _stored_values(database: Database) -> dict[str, Any]:
    return upgraded_settings(flatten(database.get("settings")))


def stored_settings(database: Database) -> Settings:
    return Settings.model_validate(nest(_stored_values(database)))


def changed_defaults(database: Database, settings: Settings) -> list[str]:
    """Where a stored run will learn by today's defaults. Any other difference is refused."""
    if database.get("snapshot") is None:
        return []
    stored, defaults = _stored_values(database), _values(Settings())
    then = defaults | upgraded_settings(database.get("defaults") or FORMAT_1_DEFAULTS)
    followed, refused = list[str](), list[str]()
    for key, value in _values(settings).items():
        if stored.get(key, value) != value and not key.startswith(_FREE_TO_CHANGE):
            is_default = (stored[key], value) == (then[key], defaults[key])
            difference = f"{key} was {stored[key]!r} and is now {value!r}"
            (followed if is_default else refused).append(difference)
    if refused:
        raise TrisaFedError(
            f"{settings.server.state} holds a run with other settings: {'; '.join(refused)}."
            " Give the same settings to resume it, or another --state for a new run"
        )
    return followed


def store_settings(database: Database, settings: Settings) -> None:
    database.set("defaults", _values(Settings()))
    database.set("settings", settings.model_dump(mode="json"))
