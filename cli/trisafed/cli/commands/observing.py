"""Commands that show a run from its folder, and change nothing in it."""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trisafed.cli import process
from trisafed.cli.options import STATE, AsJson, State
from trisafed.common.errors import TrisaFedError

app = typer.Typer()

Run = Annotated[Path, Argument(metavar="DIR", help="The server's state folder.")]


@app.command()
def status(state: State = STATE, as_json: AsJson = False) -> None:
    """Show how a run stands. That is its round, scores and clients, and what it waits for."""
    from trisafed.cli.status import render_status
    from trisafed.server.observing.status import read_status

    found = read_status(state)
    print(json.dumps(found) if as_json else render_status(found))


@app.command()
def dashboard(
    state: Run, listen: Annotated[str, Option(metavar="HOST:PORT")] = "127.0.0.1:0"
) -> None:
    """Serve a run's dashboard, and print its URL. The run may be live or finished."""
    from trisafed.common.addresses import check_address
    from trisafed.server.observing.record import read
    from trisafed.server.observing.web import Web, token_of

    try:
        check_address(listen)
    except ValueError as error:
        raise TrisaFedError(f"--listen: {error}") from None
    process.exit_cleanly_on_sigterm()
    with read(state):
        token = token_of(state, keep=False)
    with Web(state, listen, token) as web:
        print(web.url, flush=True)
        web.serve_forever()


@app.command()
def history(
    state: Run,
    updates: Annotated[bool, Option("--updates", help="A row for each update instead.")] = False,
) -> None:
    """Print a run's history as CSV, with a row for each round."""
    from trisafed.server.observing.tables import write_csv

    write_csv(state, sys.stdout, updates)


@app.command()
def tensorboard(state: Run, logs: Annotated[Path, Argument(metavar="LOGDIR")]) -> None:
    """Write a run's curves for TensorBoard. A second call brings them up to date."""
    from trisafed.server.observing.boards import Board

    with closing(Board(state, logs)) as board:
        board.catch_up()
    print(f"Wrote {board.folder}. See it with: tensorboard --logdir {logs}")
