"""An empty file beside run.db, whose name says how far the run has come.

SQLite cannot tell a log that is missing, cut or damaged from one that a crash cut short, and goes
back in silence. The mark is renamed after each synced commit, so run.db is never behind it. As a
name, it needs no room on the disk, and a copy of an earlier one cannot overwrite it.
"""

import re
from pathlib import Path
from typing import NamedTuple

_NAME = re.compile(r"mark-([0-9a-f]{12})-(\d+)-(\d+)")


class Mark(NamedTuple):
    run: int
    commits: int  # 0 until run.db has been made, or migrated
    private_rounds: int  # so that the privacy spent is known even if run.db is lost

    @property
    def name(self) -> str:
        return f"mark-{self.run:012x}-{self.commits}-{self.private_rounds}"


def marks_in(folder: Path) -> list[Mark]:
    """A sound folder has one, or none if its format is below 3."""
    names = (_NAME.fullmatch(path.name) for path in folder.glob("mark-*"))
    return sorted(Mark(int(name[1], 16), int(name[2]), int(name[3])) for name in names if name)


def move_mark(folder: Path, mark: Mark) -> None:
    if marks := marks_in(folder):
        (folder / marks[-1].name).replace(folder / mark.name)
    else:
        (folder / mark.name).touch(mode=0o600)
