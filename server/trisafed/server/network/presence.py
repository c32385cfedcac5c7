"""Activate: the stream on which a client is present, and waits for work."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from trisafed.common.dialling import HEARTBEAT_SECONDS
from trisafed.common.errors import Busy, NameTaken, Refused
from trisafed.common.framing import parse
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.protocol import spec_from_proto
from trisafed.common.settings import Limits
from trisafed.server.coordinator import Coordinator
from trisafed.server.host import Host
from trisafed.server.network.gate import Call, Context, Gate
from trisafed.server.network.messages import report_from_proto
from trisafed.server.network.peer import Peer
from trisafed.server.rules.claims import MAX_EXAMPLES, require_between
from trisafed.server.worker import Worker

_PROBE_SECONDS = 5
_HELLO_SECONDS = 60


@dataclass
class _Stream:
    call: Call
    session: str
    outbox: asyncio.Queue[pb.ServerMessage] = field(default_factory=asyncio.Queue)
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class Presence:
    def __init__(self, gate: Gate, host: Host, worker: Worker, limits: Limits) -> None:
        self._gate, self._host, self._worker, self._limits = gate, host, worker, limits
        self._streams: dict[str, _Stream] = {}

    async def activate(self, requests: AsyncIterator[bytes], context: Context) -> None:
        async with self._gate.admit(context) as call:
            first = await asyncio.wait_for(anext(requests, b""), _HELLO_SECONDS)
            hello = parse(first, pb.ClientMessage).hello
            if not 0 < len(hello.session) <= 64:
                raise Refused("the stream must start with a Hello that names its session")
            specs = await asyncio.to_thread(lambda: list(map(spec_from_proto, hello.tensors)))
            coordinator, welcome = await self._worker.call(self._host.welcome, call.name, specs)
            stream = _Stream(call, hello.session)
            # Left to the first write, this would be sent again by a refusal that cancels that
            # write, and gRPC would never end the call.
            await context.send_initial_metadata(())
            await self._claim_name(stream)
            loop = asyncio.get_running_loop()

            def send(message: pb.ServerMessage) -> None:
                loop.call_soon_threadsafe(stream.outbox.put_nowait, message)

            peer = Peer(call.name, hello.session, hello.evaluates, send)
            stream.outbox.put_nowait(pb.ServerMessage(welcome=welcome))
            writer = asyncio.create_task(_write(stream.outbox, context))
            try:
                async for data in requests:
                    self._gate.count_request(call.name)
                    coordinator.activity.hear(call.name)
                    await self._handle(parse(data, pb.ClientMessage), stream, peer, coordinator)
            finally:
                writer.cancel()
                self._worker.post(coordinator.disconnect, peer)
                del self._streams[call.name]
                stream.closed.set()

    @contextmanager
    def heartbeat(self, name: str) -> Iterator[None]:
        """Lets a client hear the server while it uploads."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def beat() -> None:
            nonlocal timer
            if stream := self._streams.get(name):
                stream.outbox.put_nowait(pb.ServerMessage(probe=pb.Probe()))
            timer = loop.call_later(HEARTBEAT_SECONDS, beat)

        timer = loop.call_later(HEARTBEAT_SECONDS, beat)
        try:
            yield
        finally:
            timer.cancel()

    async def _claim_name(self, stream: _Stream) -> None:
        """A process that still answers keeps its name. One that is dead or frozen loses it."""
        name = stream.call.name
        while holder := self._streams.get(name):
            if holder.session != stream.session and await _answers(holder):
                own = "an invite" if stream.call.credential else "a name"
                raise NameTaken(
                    f"another live process is connected as '{name}'; each needs {own} of its own"
                )
            if not holder.closed.is_set():
                holder.call.interrupt(Busy(f"a newer connection took the name '{name}'"))
            await holder.closed.wait()
        if len(self._streams) >= self._limits.connections:
            raise Busy(f"the server is at its limit of {self._limits.connections} clients")
        self._streams[name] = stream

    async def _handle(
        self, message: pb.ClientMessage, stream: _Stream, peer: Peer, coordinator: Coordinator
    ) -> None:
        match message.WhichOneof("kind"):
            case "report":
                await self._worker.call(coordinator.report, peer, report_from_proto(message.report))
            case "skip":
                await self._worker.call(coordinator.skip, peer.name, message.skip.task)
            case "score":
                score = message.score
                require_between("a score's example count", score.examples, 0, MAX_EXAMPLES)
                answer = (peer.name, score.round, score.examples, dict(score.metrics))
                await self._worker.call(coordinator.scoring.answer, *answer)
            case "probe":
                stream.answered.set()
                stream.call.last_heartbeat = time.monotonic()
            case _:
                raise Refused("after Hello, a message must be a Report, Skip, Score or Probe")


async def _answers(stream: _Stream) -> bool:
    stream.answered.clear()
    stream.outbox.put_nowait(pb.ServerMessage(probe=pb.Probe()))
    waits = [asyncio.create_task(event.wait()) for event in (stream.answered, stream.closed)]
    try:
        await asyncio.wait(waits, timeout=_PROBE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
    return stream.answered.is_set()


async def _write(outbox: asyncio.Queue[pb.ServerMessage], context: Context) -> None:
    while True:
        message = await outbox.get()
        try:
            await context.write(message.SerializeToString())
        except Exception:
            return  # the stream is broken, which its reader finds too
