"""The `trisafed` command's entry point."""

import logging
import os
from typing import Annotated

import typer

from trisafed.cli import process
from trisafed.cli.commands import (
    access,
    demo,
    deploying,
    observing,
    running,
    simulating,
    steering,
    storing,
)

app = typer.Typer(
    help="Asynchronous federated learning for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for family in (demo, running, access, observing, steering, storing, deploying, simulating):
    app.add_typer(family.app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"trisafed {version('trisafed')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its errors in our own words
    process.write_any_text()
    process.log_to(logging.StreamHandler())
    with process.without_tracebacks():
        app(prog_name="trisafed")
