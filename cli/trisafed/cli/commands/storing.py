"""Commands that check, copy and put back a state folder."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

app = typer.Typer()

Dir = Annotated[Path, Argument(metavar="DIR")]
Spent = Annotated[
    float | None,
    Option(
        metavar="EPSILON",
        min=0,
        help="The last epsilon that a private run showed, if DIR no longer says.",
    ),
]


@app.command()
def verify(state: Dir) -> None:
    """Check every file of a run, which may be live. Exits 1 if any is damaged."""
    from trisafed.server.upkeep.commands import verify

    print(verify(state))


@app.command()
def backup(state: Dir, out: Annotated[Path, Argument(metavar="OUT")]) -> None:
    """Copy a run into a new folder, as it is at one instant. It may be live."""
    from trisafed.server.upkeep.commands import backup

    print(backup(state, out))


@app.command()
def restore(
    source: Annotated[Path, Argument(metavar="BACKUP")], state: Dir, spent: Spent = None
) -> None:
    """Put a backup into a state folder. What was there is set aside."""
    from trisafed.server.upkeep.commands import restore

    print(restore(source, state, spent))


@app.command()
def recover(state: Dir, spent: Spent = None) -> None:
    """Go on from the last sound state of a damaged run. What was there is set aside."""
    from trisafed.server.upkeep.commands import recover

    print(recover(state, spent))
