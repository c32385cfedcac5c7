"""`trisafed health`: the standard gRPC health check. It runs often, so it loads no torch."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from trisafed.common.errors import TrisaFedError
from trisafed.common.invite import Invite
from trisafed.common.protocol import SERVICE
from trisafed.common.settings import check_address
from trisafed.server.network.access import Entrance


def require_serving(address: str, trust: Entrance | Invite | None, seconds: float) -> None:
    """`trust` says how to recognise the server, wherever it is dialled. None means no TLS."""
    try:
        host = check_address(address).rpartition(":")[0]
    except ValueError as error:
        raise TrisaFedError(str(error)) from None
    is_local = host in ("localhost", "[::1]") or host.startswith("127.")
    options: list[tuple[str, int | str]] = [("grpc.enable_http_proxy", int(not is_local))]
    if trust is None:
        channel = grpc.insecure_channel(address, options)
    else:
        options.append(("grpc.ssl_target_name_override", trust.server_name or trust.address))
        roots = grpc.ssl_channel_credentials(trust.authority.encode() if trust.authority else None)
        channel = grpc.secure_channel(address, roots, options)
    request = health_pb2.HealthCheckRequest(service=SERVICE)
    with channel:
        try:
            status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=seconds).status
        except grpc.RpcError as error:
            cause = "".join(filter(str.isprintable, error.details() or error.code().name))
            raise TrisaFedError(
                f"no healthy server at {address} ({cause.rpartition('last error: ')[2]})"
            ) from None
    if status != health_pb2.HealthCheckResponse.SERVING:
        raise TrisaFedError(f"the server at {address} answers, but is not serving")
