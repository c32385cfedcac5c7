"""PullModel and PushUpdate."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from dataclasses import replace
from typing import TypeVar

from trisafed.common.errors import Busy, Refused
from trisafed.common.framing import parse, unframe
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.settings import Limits
from trisafed.server.coordinator import Coordinator
from trisafed.server.host import Host
from trisafed.server.learning.uploads import Inspection, check_parts
from trisafed.server.network.gate import Context, Gate
from trisafed.server.network.messages import report_from_proto, update_from_proto
from trisafed.server.network.presence import Presence
from trisafed.server.network.turns import TURNS, Turn
from trisafed.server.rules.facts import Task, Update
from trisafed.server.rules.layers import scope
from trisafed.server.storage.folder import Spool
from trisafed.server.worker import Worker

T = TypeVar("T")
Pieces = Sequence[bytes | memoryview]


class _Clock:
    """The time limits of one transfer."""

    def __init__(self, limits: Limits, turn: Turn) -> None:
        self._stall, self._longest = limits.stall_seconds, limits.transfer_seconds
        self._deadline, self._turn = time.monotonic() + self._longest, turn

    async def wait_for(self, chunk: Awaitable[T]) -> T:
        with self._turn.waiting_for_client():
            async with asyncio.timeout(min(self._stall, self._deadline - time.monotonic())):
                return await chunk

    def overrun(self) -> str:
        if time.monotonic() < self._deadline:
            return f"stalled for {self._stall:g} s (limits.stall_seconds)"
        return f"took over {self._longest:g} s (limits.transfer_seconds)"


class Transfers:
    def __init__(
        self, gate: Gate, presence: Presence, host: Host, worker: Worker, limits: Limits
    ) -> None:
        self._gate, self._presence = gate, presence
        self._host, self._worker, self._limits = host, worker, limits
        self._pulls, self._pushes = asyncio.Semaphore(TURNS), asyncio.Semaphore(TURNS)

    def _coordinator(self) -> Coordinator:
        if self._host.coordinator is None:
            raise Busy("the server has no model yet")
        return self._host.coordinator

    async def pull(self, data: bytes, context: Context) -> None:
        async with self._gate.admit(context, "download") as call, Turn(self._pulls) as turn:
            coordinator, request = self._coordinator(), parse(data, pb.PullRequest)
            exact_round = request.exact_round if request.HasField("exact_round") else None
            if coordinator.takes_turns:
                await turn.take()
            clock = _Clock(self._limits, turn)
            for chunk in coordinator.edition(exact_round).stream(set(request.held)):
                try:
                    await clock.wait_for(context.write(chunk))
                except TimeoutError:
                    raise Busy(f"the download {clock.overrun()}") from None
                coordinator.bytes_down += len(chunk)
                coordinator.activity.hear(call.name)

    async def push(self, requests: AsyncIterator[bytes], context: Context) -> bytes:
        async with self._gate.admit(context, "upload") as call, Turn(self._pushes) as turn:
            coordinator = self._coordinator()
            requests = self._timed(call.name, requests, _Clock(self._limits, turn))
            chunk, pieces = unframe(await anext(requests, b""), pb.UpdateChunk)
            if not chunk.HasField("header"):
                raise Refused("an upload must start with its header")
            upload = coordinator.activity.begin_upload(call.name)
            try:
                report = report_from_proto(chunk.header.report)
                update = update_from_proto(chunk.header, call.name)
                outcome: Task | int | None = coordinator.open_task(update) if pieces else None
                outcome = outcome or await self._worker.call(coordinator.expect, update)
                if isinstance(outcome, Task):
                    if not pieces:
                        await turn.take()
                        with turn.waiting_for_client():
                            await context.send_initial_metadata(())
                    update = await self._receive(update, outcome, pieces, requests, context)
                    turn.hand_on()
                    outcome = await self._worker.call(coordinator.accept, update, report)
            except Refused as refusal:
                self._worker.post(coordinator.refuse, call.name, chunk.header.task, str(refusal))
                raise
            finally:
                coordinator.activity.end_upload(call.name, upload)
        return pb.Receipt(round=outcome).SerializeToString()

    async def _timed(
        self, name: str, requests: AsyncIterator[bytes], clock: _Clock
    ) -> AsyncIterator[bytes]:
        while True:
            try:
                with self._presence.heartbeat(name):
                    data = await clock.wait_for(anext(requests, None))
            except TimeoutError:
                raise Refused(f"the upload {clock.overrun()}") from None
            if data is None:
                return
            coordinator = self._coordinator()
            coordinator.bytes_up += len(data)
            coordinator.activity.hear(name)
            yield data

    async def _receive(
        self,
        update: Update,
        task: Task,
        first: Pieces,
        requests: AsyncIterator[bytes],
        context: Context,
    ) -> Update:
        """Spool the pieces to disk. Whatever goes wrong, nothing of them is left."""
        run = self._coordinator().run
        model = run.model
        check_parts(model.layout, update.parts, scope(model.layout, task))
        inspection = Inspection(model.layout, update.parts, model.weights, model.holds_values)
        spool = Spool(run.folder, task.id)

        def store(pieces: Pieces) -> None:
            inspection.take(pieces)
            spool.write(pieces)
            if inspection.is_complete:
                spool.seal()

        try:
            if first:
                await asyncio.to_thread(store, first)
            async for data in requests:
                if not (pieces := unframe(data, pb.UpdateChunk)[1]):
                    raise Refused("a chunk of the upload holds no piece")
                await asyncio.to_thread(store, pieces)
            if not inspection.is_complete:
                # gRPC ends the requests of a broken connection as if the client had, and cancels
                # the call just after. Only a client that is still there is to blame.
                await asyncio.sleep(0.2)
                raise Refused("wrong length: the upload ended before its last piece")
            await self._gate.identify(context)  # the invite may have been revoked meanwhile
        except BaseException:
            asyncio.get_running_loop().run_in_executor(None, spool.discard)
            raise
        update = inspection.measured(update)
        return replace(update, file=spool.name, bytes=spool.size, checksums=tuple(spool.checksums))
