"""Flags that several commands take."""

from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from trisafed.common.presets import PRESETS

if TYPE_CHECKING:
    from trisafed.common.settings import Settings

STATE = Path("trisafed-state")
DATA = "sample, fashion-mnist, mnist, cifar10, a file or folder, or pkg.mod:factory."

Preset = Annotated[str | None, Option(metavar="NAME", help=f"One of {', '.join(PRESETS)}.")]
Config = Annotated[Path | None, Option(metavar="FILE.toml", help="A file of settings.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="SECTION.KEY=VALUE", help="One setting. Repeatable.")
]
Rounds = Annotated[int | None, Option(metavar="N", help="Stop after this many rounds.")]
Epochs = Annotated[
    float | None,
    Option(metavar="N", help="Stop once the clients have trained on N times their data."),
]
State = Annotated[Path, Option(metavar="DIR", help="The server's state folder.")]
DeviceState = Annotated[
    Path | None, Option(metavar="DIR", help="Where this device remembers things.")
]
Label = Annotated[str | None, Option(metavar="COLUMN", help="The column of a table to predict.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


Log = Annotated[
    LogFormat,
    Option(envvar="TRISAFED_OBSERVE__LOG", case_sensitive=False, help="The log's format."),
]


def settings_from(
    preset: str | None,
    config: Path | None,
    assignments: list[str] | None,
    flags: Mapping[str, object],
    defaults: Mapping[str, object] | None = None,
) -> "Settings":
    from trisafed.common.configuration import load_settings

    return load_settings(preset, config, overrides_from(assignments, flags), defaults)


def overrides_from(assignments: list[str] | None, flags: Mapping[str, object]) -> dict[str, object]:
    from trisafed.common.configuration import parse_assignments

    given = {key: value for key, value in flags.items() if value is not None}
    return parse_assignments(assignments or []) | given
