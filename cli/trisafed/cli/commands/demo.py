"""Commands that run the demo."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trisafed.cli import process
from trisafed.cli.options import (
    DATA,
    AsJson,
    Assignments,
    Config,
    DeviceState,
    Log,
    LogFormat,
    Preset,
    Rounds,
    settings_from,
)

app = typer.Typer()


@app.command()
def demo(
    clients: Annotated[int, Option(metavar="N", min=1, max=100)] = 8,
    data: Annotated[str, Option(help=f"Labelled images: {DATA}")] = "sample",
    seconds: Annotated[
        float | None,
        Option(metavar="N", help="How long to train. [default: 30, or 240 on much data]"),
    ] = None,
    rounds: Rounds = None,
    preset: Preset = None,
    config: Config = None,
    assignments: Assignments = None,
    state: Annotated[
        Path | None, Option(metavar="DIR", help="[default: a new folder in trisafed-demo]")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a real federation on this machine. The server and each client are processes."""
    flags = {"stop.rounds": rounds, "stop.seconds": seconds}
    defaults: dict[str, object] = {"schedule.min_clients": clients}
    if not settings_from(preset, config, assignments, flags).privacy.epsilon:
        defaults["schedule.concurrency"] = max(2, clients * 3 // 4)  # so that it has to select
        defaults["weighting.information"] = "entropy"
    settings = settings_from(preset, config, assignments, flags, defaults)
    process.exit_cleanly_on_sigterm()
    from trisafed.cli.demo.run import run_demo

    summary = run_demo(settings, clients, data, state, as_json)
    if as_json:
        print(json.dumps(summary))


@app.command()
def demo_device(
    invite: Annotated[Path, Option(metavar="FILE", help="A fleet invite.")],
    devices: Annotated[
        int, Option(metavar="N", min=1, max=100, help="How many devices share the data.")
    ],
    state: DeviceState = None,
    log: Log = LogFormat.TEXT,
) -> None:
    """Run one of the demo's devices by itself. It is for a server with --model cnn."""
    process.log_as(log)
    process.exit_cleanly_on_sigterm()
    from trisafed.cli.demo.device import run_lone_device

    run_lone_device(invite, devices, state)
