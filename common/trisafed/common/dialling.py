"""Opening a channel to a server."""

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

import grpc

from trisafed.common.addresses import check_address, host_of, is_loopback
from trisafed.common.errors import TrisaFedError
from trisafed.common.invite import Entrance

# gRPC pings an end that has been silent, and hangs up unless the answer comes soon. The ping waits
# behind all the data in a proxy's buffers, so whoever receives a transfer speaks this often.
HEARTBEAT_SECONDS = 4

# gRPC's own resolver asks DNS alone, and so misses the names of mDNS, Windows and many VPNs. It
# reads this variable when a process makes its first channel or server.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")


def dial(
    address: str, trust: Entrance | None, options: Sequence[tuple[str, Any]] = ()
) -> grpc.Channel:
    """`trust` says how to recognise the server, wherever it is dialled. None means no TLS."""
    try:
        check_address(address)
    except ValueError as error:
        raise TrisaFedError(str(error)) from None
    options = [*options, ("grpc.enable_http_proxy", int(not is_loopback(address)))]
    if trust is None:
        return grpc.insecure_channel(address, options)
    # gRPC sends this as it is for SNI, where a port would defeat a proxy that routes by name.
    options.append(("grpc.ssl_target_name_override", trust.server_name or host_of(trust.address)))
    roots = grpc.ssl_channel_credentials(trust.authority.encode() if trust.authority else None)
    return grpc.secure_channel(address, roots, options)


def details_of(error: grpc.RpcError) -> str:
    """What the other end said, safe to print."""
    return "".join(filter(str.isprintable, error.details() or error.code().name))


def tls_mismatch(error: grpc.RpcError) -> str:
    """What is wrong with whatever answered, if an invite cannot be for it."""
    details = details_of(error)
    if "CERTIFICATE_VERIFY_FAILED" in details or "verification check failed" in details.lower():
        return "is not the one that made this invite: its certificate does not verify"
    return "has no TLS, so it takes no invites" if "WRONG_VERSION_NUMBER" in details else ""


def cause_of(error: grpc.RpcError, address: str) -> str:
    """Why a call failed. It names what was dialled, if a name or a proxy led elsewhere."""
    details = details_of(error)
    if details.startswith("errors resolving"):
        reason = re.sub(r" syscall: .*|]$", "", details).rpartition(": ")[2]
        return f"cannot look up {host_of(address)}: {reason}"
    if not (found := re.search(r"ipv[46]:(\S+:\d+): (?:.*: )?(.+)", details)):
        return details
    peer, cause = unquote(found[1]), found[2].replace("tcp handshaker shutdown", "no answer")
    return cause if peer == address else f"{cause}, at {peer}"
