"""`trisafed health`: the standard gRPC health check. It runs often, so it loads no torch."""

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from trisafed.common.dialling import cause_of, dial, tls_mismatch
from trisafed.common.errors import TrisaFedError
from trisafed.common.invite import Entrance
from trisafed.common.protocol import SERVICE


def require_serving(address: str, trust: Entrance | None, seconds: float) -> None:
    request = health_pb2.HealthCheckRequest(service=SERVICE)
    with dial(address, trust) as channel:
        try:
            status = health_pb2_grpc.HealthStub(channel).Check(request, timeout=seconds).status
        except grpc.RpcError as error:
            mismatch = tls_mismatch(error)
            cause = f"the one there {mismatch}" if mismatch else cause_of(error, address)
            raise TrisaFedError(f"no healthy server at {address} ({cause})") from None
    if status != health_pb2.HealthCheckResponse.SERVING:
        raise TrisaFedError(
            f"the server at {address} answers, but is not serving: its disk is full or failing"
        )
