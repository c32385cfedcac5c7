"""A client written from the .proto file alone, which can be made to misbehave."""

import queue

import grpc
import numpy as np
import pytest

from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.protocol import spec_to_proto
from trisafed.common.tensors import describe


class RawClient:
    def __init__(self, address, name, model, session="raw", evaluates=False):
        options = [("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.insecure_channel(address, options)
        self._metadata = [("trisafed-name-bin", name.encode())]
        self._outbox = queue.SimpleQueue()
        tensors = map(spec_to_proto, describe(model))
        self.send(hello=pb.Hello(session=session, tensors=tensors, evaluates=evaluates))
        self._stream = self._call("stream_stream", "Activate", iter(self._outbox.get, None))
        self.groups = self.receive().welcome.groups
        self.send(report=pb.Report())

    def _call(self, kind, method, request):
        path = f"/trisafed.v1.Federation/{method}"
        call = getattr(self.channel, kind)(path, lambda message: message.SerializeToString())
        return call(request, metadata=self._metadata, timeout=120)

    def send(self, **message):
        self._outbox.put(pb.ClientMessage(**message))

    def receive(self):
        messages = map(pb.ServerMessage.FromString, self._stream)
        return next(message for message in messages if not message.HasField("probe"))

    def task(self):
        message = self.receive()
        assert message.HasField("task"), message
        return message.task

    def pull(self, held=(), **request):
        replies = self._call("unary_stream", "PullModel", pb.PullRequest(held=held, **request))
        chunks = list(map(pb.ModelChunk.FromString, replies))
        return chunks[0].header, [piece for chunk in chunks for piece in chunk.pieces]

    def chunks(self, task, value=1.0, **header):
        """An update that adds `value` to everything in the task's scope."""
        parts = [pb.Part(group=index, codec="lossless") for index in task.groups]
        fields = {"task": task.id, "version": task.round - 1, "examples": 1, "parts": parts}
        chunks = [pb.UpdateChunk(header=pb.UpdateChunk.Header(**fields | header))]
        for index in task.groups:
            data = np.full(self.groups[index].size, value, "<f4").tobytes()
            pieces = (data[start : start + 2**20] for start in range(0, len(data), 2**20))
            chunks += [pb.UpdateChunk(pieces=[piece]) for piece in pieces]
        return chunks

    def push(self, chunks):
        """The round on the receipt."""
        return pb.Receipt.FromString(self._call("stream_unary", "PushUpdate", iter(chunks))).round

    def start_push(self, chunks):
        call = self.channel.stream_unary(
            "/trisafed.v1.Federation/PushUpdate", pb.UpdateChunk.SerializeToString
        )
        return call.future(chunks, metadata=self._metadata, timeout=120)

    def refusal(self, chunks):
        with pytest.raises(grpc.RpcError) as caught:
            self.push(chunks)
        assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT, caught.value
        return caught.value.details()

    def close(self):
        self._outbox.put(None)
        self.channel.close()
