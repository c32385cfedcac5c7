"""`trisafed health`: the standard gRPC health check. It runs often, so it loads no torch."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from trisafed.common.dialling import cause_of, details_of, dial
from trisafed.common.errors import TrisaFedError
from trisafed.common.invite import Entrance
from trisafed.common.protocol import SERVICE


def require_serving(address: str, trust: Entrance | None, seconds: float) -> None:
    request = health_pb2.HealthCheckRequest(service=SERVICE)
    with dial(address, trust) as channel:
        try:
            status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=seconds).status
        except grpc.RpcError as error:
            cause = _mismatch(details_of(error)) or cause_of(error, address)
            raise TrisaFedError(f"no healthy server at {address} ({cause})") from None
    if status != health_pb2.HealthCheckResponse.SERVING:
        raise TrisaFedError(
            f"the server at {address} answers, but is not serving: its disk is full or failing"
        )


def _mismatch(details: str) -> str | None:
    if "CERTIFICATE_VERIFY_FAILED" in details or "verification check failed" in details.lower():
        return "the one there did not make this invite: its certificate does not verify"
    if "WRONG_VERSION_NUMBER" in details:
        return "the one there has no TLS; check it with --insecure"
    return None
