"""The standard gRPC health service. A server that cannot store updates is not serving."""

import asyncio
from collections.abc import Callable

from grpc_health.v1 import health, health_pb2

from trisafed.common.protocol import SERVICE

_LOOK_SECONDS = 0.25


class Health:
    def __init__(self, can_store: Callable[[], bool]) -> None:
        self.servicer = health.aio.HealthServicer()
        self._can_store, self._status = can_store, None

    async def refresh(self) -> None:
        answers = health_pb2.HealthCheckResponse
        status = answers.SERVING if self._can_store() else answers.NOT_SERVING
        if status != self._status:
            self._status = status
            for service in (SERVICE, health.OVERALL_HEALTH):
                await self.servicer.set(service, status)

    async def watch(self) -> None:
        """Runs for the server's life."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self.refresh()
