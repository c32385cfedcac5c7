"""The commands and their flags. Each imports what it needs, since torch takes seconds to load."""

import json
import logging
import os
from contextlib import closing
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trisafed.cli import observing, process, simulating, steering
from trisafed.cli.options import (
    DATA,
    STATE,
    AsJson,
    Assignments,
    Config,
    DeviceState,
    Label,
    Preset,
    Rounds,
    State,
    settings_from,
)
from trisafed.common.constants import GIVE_UP_SECONDS
from trisafed.common.errors import TrisaFedError


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


Log = Annotated[
    LogFormat,
    Option(envvar="TRISAFED_OBSERVE__LOG", case_sensitive=False, help="The log's format."),
]

app = typer.Typer(
    help="Asynchronous federated learning for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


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


@app.command()
def invite(
    name: str,
    state: State = STATE,
    out: Annotated[Path | None, Option(metavar="FILE", help="[default: NAME.invite]")] = None,
    devices: Annotated[
        int | None,
        Option(metavar="N", min=1, max=10**6, help="Enrol a fleet, as NAME-1 to NAME-N."),
    ] = None,
    exist_ok: Annotated[
        bool, Option("--exist-ok", help="Succeed if the file holds this invite already.")
    ] = False,
) -> None:
    """Write the file that lets a device in."""
    from trisafed.server.network.access import Access

    out = out or Path(f"{name}.invite")
    with closing(Access(state)) as access:
        if exist_ok and out.exists():
            print(f"Kept {out}, which points to {access.confirm(name, out, devices).address}.")
            return
        address = access.invite(name, out, devices).address
    print(f"Wrote {out}, which points to {address}. It holds a secret: send it privately.")


@app.command()
def revoke(name: str, state: State = STATE) -> None:
    """Shut a device or a whole fleet out, at once."""
    from trisafed.server.network.access import Access

    with closing(Access(state)) as access:
        print(f"Revoked {', '.join(access.revoke(name))}.")


@app.command()
def status(state: State = STATE, as_json: AsJson = False) -> None:
    """Show a run's round, scores and clients, and what it is waiting for."""
    from trisafed.cli.status import render_status
    from trisafed.server.status import read_status

    found = read_status(state)
    print(json.dumps(found) if as_json else render_status(found))


@app.command()
def health(
    state: State = STATE,
    invite: Annotated[
        Path | None, Option(metavar="FILE", help="Check from a device, in place of --state.")
    ] = None,
    server: Annotated[
        str | None, Option(metavar="HOST:PORT", help="[default: the address that invites point to]")
    ] = None,
    insecure: Annotated[bool, Option("--insecure", help="No TLS. Needs --server.")] = False,
    timeout: Annotated[float, Option(metavar="SECONDS", min=0.1, max=3600)] = 10,
) -> None:
    """Exit 0 if the server answers a gRPC health check, and 1 if not."""
    from trisafed.cli.health import require_serving
    from trisafed.common.invite import Invite
    from trisafed.server.network.access import Access

    if insecure:
        if invite or not server:
            raise TrisaFedError("with --insecure, give --server HOST:PORT and no --invite")
        require_serving(server, None, timeout)
    elif invite:
        trust = Invite.load(invite)
        require_serving(server or trust.address, trust, timeout)
    else:
        with closing(Access(state)) as access:
            entrance = access.entrance()
        require_serving(server or entrance.address, entrance, timeout)
    print("serving")


@app.command()
def export(
    state: Annotated[Path, Argument(metavar="DIR")],
    out: Annotated[Path, Argument(metavar="OUT.safetensors")],
    best: Annotated[bool, Option("--best", help="The model with the best score.")] = False,
    last: Annotated[
        bool, Option("--last", help="The last, even if a score stopped the run.")
    ] = False,
) -> None:
    """Write the model to deploy, from a live, finished or killed run."""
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
    """Train a real federation on this machine: a server and client processes."""
    flags = {"stop.rounds": rounds, "stop.seconds": seconds}
    defaults = {"schedule.min_clients": clients}
    if not settings_from(preset, config, assignments, flags).privacy.epsilon:
        defaults["schedule.concurrency"] = max(2, clients * 3 // 4)  # so that it has to select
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
    """Train on one device's share of the sample, for a server with --model cnn."""
    process.log_as(log)
    process.exit_cleanly_on_sigterm()
    from trisafed.cli.demo.device import run_lone_device

    run_lone_device(invite, devices, state)


app.add_typer(observing.app)
app.add_typer(steering.app)
app.add_typer(simulating.app)


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # we report its errors in our own words
    process.log_to(logging.StreamHandler())
    with process.without_tracebacks():
        app(prog_name="trisafed")
