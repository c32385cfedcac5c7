"""Opening a channel to a server."""

from collections.abc import Sequence
from typing import Any

import grpc

from trisafed.common.errors import TrisaFedError
from trisafed.common.invite import Entrance
from trisafed.common.settings import check_address


def dial(
    address: str, trust: Entrance | None, options: Sequence[tuple[str, Any]] = ()
) -> grpc.Channel:
    """`trust` says how to recognise the server, wherever it is dialled. None means no TLS."""
    try:
        host = check_address(address).rpartition(":")[0]
    except ValueError as error:
        raise TrisaFedError(str(error)) from None
    is_local = host in ("localhost", "[::1]") or host.startswith("127.")
    options = [*options, ("grpc.enable_http_proxy", int(not is_local))]
    if trust is None:
        return grpc.insecure_channel(address, options)
    options.append(("grpc.ssl_target_name_override", trust.server_name or trust.address))
    roots = grpc.ssl_channel_credentials(trust.authority.encode() if trust.authority else None)
    return grpc.secure_channel(address, roots, options)


def details_of(error: grpc.RpcError) -> str:
    """What the other end said, safe to print."""
    return "".join(filter(str.isprintable, error.details() or error.code().name))
