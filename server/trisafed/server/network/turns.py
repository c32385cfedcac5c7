"""Large transfers take turns while the server is what holds them up.

gRPC buffers a few MiB for each transfer that is faster than the server, so letting all start at
once would make memory grow with the fleet. A slow link fills no buffer, and soon hands its turn on.
"""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

TURNS = 4
_PATIENCE_SECONDS = 0.1  # spent waiting for the client, over the whole transfer


class Turn:
    def __init__(self, turns: asyncio.Semaphore) -> None:
        self._turns, self._patience, self._held = turns, _PATIENCE_SECONDS, False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.hand_on()

    async def take(self) -> None:
        self._held = await self._turns.acquire()

    def hand_on(self) -> None:
        if self._held:
            self._held = False
            self._turns.release()

    @contextmanager
    def waiting_for_client(self) -> Iterator[None]:
        if not self._held:
            yield
            return
        began = time.monotonic()
        timer = asyncio.get_running_loop().call_later(self._patience, self.hand_on)
        try:
            yield
        finally:
            timer.cancel()
            self._patience -= time.monotonic() - began
