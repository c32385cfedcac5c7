"""Commands that take part in a run."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trisafed.cli import process
from trisafed.cli.options import (
    DATA,
    STATE,
    Assignments,
    Config,
    DeviceState,
    Epochs,
    Label,
    Log,
    LogFormat,
    Preset,
    Rounds,
    settings_from,
)
from trisafed.common.constants import GIVE_UP_SECONDS
from trisafed.common.errors import TrisaFedError

app = typer.Typer()


@app.command()
def server(
    model: Annotated[
        str | None, Option(help="pkg.mod:build, a .safetensors file, or table, image or cnn.")
    ] = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="[default: 127.0.0.1:50051]")
    ] = None,
    advertise: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The address that invites point to.")
    ] = None,
    state: Annotated[
        Path | None, Option(metavar="DIR", help=f"Where the run is kept. [default: {STATE}]")
    ] = None,
    rounds: Rounds = None,
    epochs: Epochs = None,
    min_clients: Annotated[
        int | None, Option(metavar="N", help="Wait for this many clients before starting.")
    ] = None,
    preset: Preset = None,
    config: Config = None,
    assignments: Assignments = None,
    eval_data: Annotated[str | None, Option(help=f"Score the model on {DATA}")] = None,
    label: Label = None,
    insecure: Annotated[bool, Option("--insecure", help="No TLS and no invites.")] = False,
    keep_serving: Annotated[
        bool, Option("--keep-serving", help="Stay up after the run, for clients that were away.")
    ] = False,
) -> None:
    """Hold the global model and run rounds. The same --state resumes a run."""
    flags = {
        "server.model": model,
        "server.listen": listen,
        "server.advertise": advertise,
        "server.state": state,
        "server.insecure": insecure or None,
        "server.keep_serving": keep_serving or None,
        "stop.rounds": rounds,
        "stop.epochs": epochs,
        "schedule.min_clients": min_clients,
        "evaluation.data": eval_data,
        "evaluation.label": label,
    }
    settings = settings_from(preset, config, assignments, flags)
    process.exit_cleanly_on_sigterm()
    process.allow_many_connections()
    from trisafed.server.daemon import serve

    serve(settings)


@app.command()
def client(
    model: Annotated[str, Option(help="pkg.mod:build, or table, image or cnn.")],
    data: Annotated[str, Option(help=DATA)],
    invite: Annotated[Path | None, Option(metavar="FILE", help="From `trisafed invite`.")] = None,
    label: Label = None,
    hold_out: Annotated[
        float, Option(min=0, max=0.9, help="The share of the data that scores the model.")
    ] = 0.1,
    save: Annotated[
        Path | None, Option(metavar="OUT.safetensors", help="Keep the final model here.")
    ] = None,
    device: Annotated[str, Option(help="Where to train, such as cuda.")] = "cpu",
    state: DeviceState = None,
    give_up_after: Annotated[
        float, Option(metavar="SECONDS", min=0, help="How long the server may be out of reach.")
    ] = GIVE_UP_SECONDS,
    insecure: Annotated[bool, Option("--insecure", help="No TLS and no invite.")] = False,
    server: Annotated[str | None, Option(metavar="HOST:PORT", help="With --insecure.")] = None,
    name: Annotated[str | None, Option(help="With --insecure.")] = None,
    log: Log = LogFormat.TEXT,
) -> None:
    """Train on this device's data until the run is over."""
    process.log_as(log)
    target = server if insecure else invite
    if not target or (invite and server) or (insecure and not name):
        raise TrisaFedError("give --invite FILE, or else --insecure --server HOST:PORT --name NAME")
    process.exit_cleanly_on_sigterm()
    from trisafed.client.site import run_site
    from trisafed.common.data.sources import open_source

    run_site(
        target,
        model,
        open_source(data, label=label),
        held_share=hold_out,
        device=device,
        save=save,
        insecure=insecure,
        name=name,
        state=state,
        give_up_after=give_up_after,
    )
