"""Commands that put a trained model to use."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trisafed.common.errors import TrisaFedError

app = typer.Typer()


@app.command()
def export(
    state: Annotated[Path, Argument(metavar="DIR")],
    out: Annotated[Path, Argument(metavar="OUT.safetensors")],
    best: Annotated[bool, Option("--best", help="The model with the best score.")] = False,
    last: Annotated[
        bool, Option("--last", help="The last, even if a score stopped the run.")
    ] = False,
) -> None:
    """Write the model to deploy. The run may be live, finished or killed."""
    if best and last:
        raise TrisaFedError("give --best or --last, not both")
    from trisafed.server.export import export

    round_number = export(state, out, "best" if best else "last" if last else "final")
    print(f"Wrote the model of round {round_number} to {out}.")


@app.command()
def predict(
    weights: Annotated[Path, Argument(metavar="MODEL.safetensors")],
    data: Annotated[Path, Argument(help="A table or an image folder. It needs no labels.")],
    model: Annotated[str | None, Option(help="pkg.mod:build, if the run used one.")] = None,
) -> None:
    """Apply an exported model to new rows or images, and print CSV."""
    from trisafed.cli.predict import print_predictions

    print_predictions(weights, data, model)
