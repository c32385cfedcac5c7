"""Commands that steer a live run."""

from typing import Annotated

import typer
from typer import Argument

from trisafed.cli.options import STATE, State

app = typer.Typer()


@app.command()
def pause(state: State = STATE) -> None:
    """Grant no tasks and close no rounds, until `resume`. Updates in flight are kept."""
    from trisafed.server.steering import give_order

    print(give_order(state, "pause"))


@app.command()
def resume(state: State = STATE) -> None:
    """Go on after `pause`."""
    from trisafed.server.steering import give_order

    print(give_order(state, "resume"))


@app.command()
def stop(state: State = STATE) -> None:
    """End the run as if this round were its last. Clients get the final model."""
    from trisafed.server.steering import give_order

    print(give_order(state, "stop"))


@app.command()
def rollback(
    round_number: Annotated[
        int | None, Argument(metavar="[ROUND]", min=0, help="Without it, list the kept rounds.")
    ] = None,
    state: State = STATE,
) -> None:
    """Go back to the model and optimizer of a kept round. Work in flight is dropped."""
    from trisafed.server.steering import give_order

    print(give_order(state, "rollback", round_number))
