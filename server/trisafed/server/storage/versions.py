"""The snapshots that a run can be rolled back to."""

import re
import shutil
from pathlib import Path


def kept_versions(models: Path) -> dict[int, Path]:
    """By round, oldest first."""
    names = (
        (re.fullmatch(r"kept-(\d+)\.safetensors", path.name), path) for path in models.iterdir()
    )
    return dict(sorted((int(name[1]), path) for name, path in names if name))


def keep_older_snapshots(models: Path, current: str, current_round: int) -> None:
    """Also those that a crash left behind. Any others but the current one are deleted."""
    for path in models.glob("snapshot-*"):
        if (round_number := int(path.name.split("-")[1])) < current_round:
            path.replace(path.with_name(f"kept-{round_number}.safetensors"))
        elif path.name != current:
            path.unlink()


def thin_out(models: Path, most: int) -> None:
    versions = kept_versions(models)
    while len(versions) > most:
        versions.pop(least_missed(list(versions))).unlink()


def least_missed(rounds: list[int]) -> int:
    """The one whose loss leaves the smallest gap for its age, so that gaps widen with age."""
    inner = range(1, len(rounds) - 1)
    at = min(
        inner, key=lambda i: (rounds[i + 1] - rounds[i - 1]) / (rounds[-1] - rounds[i]), default=0
    )
    return rounds[at]


def make_room(models: Path) -> None:
    """Kept versions give way before the disk gets too full for the run itself."""
    for path in kept_versions(models).values():
        if shutil.disk_usage(models).free < 4 * path.stat().st_size:
            path.unlink()
