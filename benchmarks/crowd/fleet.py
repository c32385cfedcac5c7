"""Light clients that speak the real protocol, thousands to a process.

Each pulls what it lacks and throws it away, then pushes a step that was encoded once for all.
"""

import asyncio
from collections.abc import Callable

import grpc
import numpy as np
from torch import nn

from benchmarks.exchange.systems.workload import STEP
from trisafed.common.codecs import codec_named
from trisafed.common.framing import chunks, frame
from trisafed.common.layout import Layout
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.protocol import (
    NAME_HEADER,
    SERVICE,
    channel_options,
    layout_from_proto,
    spec_to_proto,
)
from trisafed.common.tensors import describe

_EXAMPLES = 100
_PASSING = ("RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED", "CANCELLED")
_OPTIONS = [
    *channel_options(ping_seconds=15, answer_seconds=30),
    ("grpc.use_local_subchannel_pool", 1),  # or they would all share one connection
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
]


class Fleet:
    def __init__(self, address: str, model: nn.Module) -> None:
        self._address = address
        self._tensors = list(map(spec_to_proto, describe(model)))
        self._layout: Layout = ()
        self._steps: dict[tuple[int, str], list[bytes]] = {}
        self.joined = self.retries = 0

    async def device(self, name: str, goes_on: Callable[[pb.Task], bool] = bool) -> None:
        """Does tasks until `goes_on` declines one. A refusal or a lost server is raised."""
        headers, held = [(NAME_HEADER, name.encode())], {}
        async with grpc.aio.insecure_channel(self._address, _OPTIONS) as channel:
            activate = channel.stream_stream(
                f"/{SERVICE}/Activate",
                pb.ClientMessage.SerializeToString,
                pb.ServerMessage.FromString,
            )
            pull = channel.unary_stream(f"/{SERVICE}/PullModel", pb.PullRequest.SerializeToString)
            push = channel.stream_unary(f"/{SERVICE}/PushUpdate")

            async def download():
                header = None
                async for data in pull(pb.PullRequest(held=held.values()), metadata=headers):
                    header = header or pb.ModelChunk.FromString(data).header
                for part in header.parts:
                    held[part.group, part.meaning == pb.Part.ANCHOR] = part.stamp
                return header.version

            async def upload(task, version):
                await push(self._update(task, version), metadata=headers)

            stream = activate(metadata=headers, wait_for_ready=True)
            await stream.write(pb.ClientMessage(hello={"session": name, "tensors": self._tensors}))
            welcome = (await stream.read()).welcome
            self._layout = self._layout or layout_from_proto(welcome.groups)
            await stream.write(pb.ClientMessage(report={"examples": _EXAMPLES}))
            self.joined += 1
            while message := await stream.read():
                if message.HasField("probe"):
                    continue
                if not goes_on(task := message.task):
                    return
                version = await self._persist(download)
                await self._persist(upload, task, version)

    async def _persist(self, call, *arguments):
        """Tries again where the protocol says to, as a real client does."""
        while True:
            try:
                return await call(*arguments)
            except grpc.aio.AioRpcError as error:
                if error.code().name not in _PASSING:
                    raise
                self.retries += 1
                await asyncio.sleep(0.1)

    def _update(self, task: pb.Task, version: int):
        parts = [
            pb.Part(group=index, codec=task.codec if self._layout[index].roundable else "lossless")
            for index in task.groups
        ]
        report = pb.Report(examples=_EXAMPLES, sre=0)
        header = pb.UpdateChunk.Header(
            task=task.id, version=version, examples=_EXAMPLES, parts=parts, report=report
        )
        frames = [data for part in parts for data in self._step(part.group, part.codec)]
        return chunks([pb.UpdateChunk(header=header).SerializeToString(), *frames])

    def _step(self, index: int, codec: str) -> list[bytes]:
        if (index, codec) not in self._steps:
            group, rng = self._layout[index], np.random.default_rng(0)
            values = group.zeros()
            for slot in group.slots:
                values[slot.offset : slot.offset + slot.tensor.values] = STEP
            encode = codec_named(codec).encode
            self._steps[index, codec] = [frame(encode(values[p], rng)) for p in group.pieces()]
        return self._steps[index, codec]
