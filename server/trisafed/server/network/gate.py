"""What every call passes through: identity, limits, and errors as gRPC statuses."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeAlias

import grpc

from trisafed.common.dialling import HEARTBEAT_SECONDS
from trisafed.common.errors import Busy, NameTaken, TrisaFedError, Unauthorized
from trisafed.common.protocol import DEVICE_HEADER, NAME_HEADER, check_name
from trisafed.common.settings import Limits
from trisafed.server.integrity import Damaged
from trisafed.server.network.access import Access
from trisafed.server.storage.database import DISK_ERRORS

log = logging.getLogger("trisafed")

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"

_SWEEPS_PER_SECOND = 4
_FAILURE_SECONDS = 60  # not for good, since a balancer may keep the next attempt away
_STATUS = {
    Unauthorized: grpc.StatusCode.UNAUTHENTICATED,
    NameTaken: grpc.StatusCode.ALREADY_EXISTS,
    Busy: grpc.StatusCode.RESOURCE_EXHAUSTED,
}


@dataclass(eq=False)
class Call:
    name: str
    credential: str | None
    timer: asyncio.Timeout
    error: TrisaFedError | None = None
    last_heartbeat: float = -math.inf

    def interrupt(self, error: TrisaFedError) -> None:
        if self.error is None and not self.timer.expired():
            self.error = error
            self.timer.reschedule(0)


class Gate:
    def __init__(self, access: Access | None, limits: Limits) -> None:
        self._access, self._limits = access, limits
        self._calls: set[Call] = set()
        self._transfers: dict[tuple[str, str], Call] = {}
        self._requests: Counter[str] = Counter()  # in the current second
        self._disk_error, self._failed_at = "", -math.inf

    @property
    def is_failing(self) -> bool:
        """Whether a call has lately failed for the disk's sake, and no upload has worked since."""
        return time.monotonic() < self._failed_at + _FAILURE_SECONDS

    @property
    def is_downloading(self) -> bool:
        """A download's call ends once its last bytes are in buffers. Its heartbeats go on."""
        lately = time.monotonic() - 3 * HEARTBEAT_SECONDS
        return any(kind == "download" for _, kind in self._transfers) or any(
            call.last_heartbeat > lately for call in self._calls
        )

    def close(self) -> None:
        for call in self._calls:
            call.interrupt(Busy("the server is shutting down"))

    @asynccontextmanager
    async def admit(self, context: Context, transfer: str | None = None) -> AsyncIterator[Call]:
        """A client has one transfer of each kind at a time, which bounds its memory and disk."""
        call = None
        try:
            name, credential = await self.identify(context)
            self.count_request(name)
            async with asyncio.timeout(None) as timer:
                call = Call(name, credential, timer)
                self._calls.add(call)
                if transfer:
                    if earlier := self._transfers.get((name, transfer)):
                        earlier.interrupt(Busy(f"a newer {transfer} took this one's place"))
                    self._transfers[name, transfer] = call
                try:
                    yield call
                    if transfer == "upload":
                        self._failed_at = -math.inf
                finally:
                    self._calls.remove(call)
                    if transfer and self._transfers.get((name, transfer)) is call:
                        del self._transfers[name, transfer]
        except TimeoutError:
            if call and call.error:
                await _abort(context, call.error)
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the call took too long")
        except Damaged as error:
            self._note_failure("cannot read the state folder: %s", error)
            await _abort(context, Busy("a file of the server is damaged"))
        except TrisaFedError as error:
            if call and not transfer and not isinstance(error, Busy):
                log.warning("refused %s: %s", call.name, error)
            await _abort(context, error)
        except DISK_ERRORS as error:
            self._note_failure("cannot store what a client sent; it will try again: %s", error)
            cause = getattr(error, "strerror", None) or error  # without the server's paths
            await _abort(context, Busy(f"the server cannot write to its disk: {cause}"))

    def _note_failure(self, message: str, error: Exception) -> None:
        if self._disk_error != str(error):
            log.error(message, error)
        self._disk_error, self._failed_at = str(error), time.monotonic()

    async def identify(self, context: Context) -> tuple[str, str | None]:
        headers = dict(context.invocation_metadata() or ())
        if self._access is None:
            name = headers.get(NAME_HEADER, b"")
            assert isinstance(name, bytes)
            return check_name(name.decode(errors="replace")), None
        secret = str(headers.get("authorization", "")).removeprefix("Bearer ")
        if not secret:
            raise Unauthorized("this server lets in only clients with an invite")
        device = str(headers.get(DEVICE_HEADER, ""))
        return await asyncio.to_thread(self._access.identify, secret, device)

    def count_request(self, name: str) -> None:
        self._requests[name] += 1
        if self._requests[name] > (limit := self._limits.requests_per_second):
            raise Busy(f"'{name}' is over the limit of {limit:g} requests a second")

    async def sweep(self) -> None:
        """Runs for the server's life. Ends the open calls of revoked clients."""
        while True:
            self._requests.clear()
            for _ in range(_SWEEPS_PER_SECOND):
                await asyncio.sleep(1 / _SWEEPS_PER_SECOND)
                # New calls report it, and sweeping has to go on.
                with suppress(Damaged, *DISK_ERRORS):
                    await self._end_revoked_calls()

    async def _end_revoked_calls(self) -> None:
        revoked = await asyncio.to_thread(self._access.revoked) if self._access else ()
        for call in self._calls if revoked else ():
            if call.credential in revoked:
                call.interrupt(Unauthorized(f"the invite of '{call.name}' has been revoked"))


async def _abort(context: Context, error: TrisaFedError) -> None:
    status = _STATUS.get(type(error), grpc.StatusCode.INVALID_ARGUMENT)
    await context.abort(status, str(error)[:1000])  # gRPC drops a status that overflows metadata
