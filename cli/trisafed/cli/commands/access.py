"""Commands that let devices in, shut them out, and check that they can get in."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from trisafed.cli.options import STATE, State
from trisafed.common.errors import TrisaFedError

app = typer.Typer()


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
    """Check that the server answers. Exits 0 if it passes a gRPC health check, and 1 if not."""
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
