"""Keeps the Activate stream open from a thread of its own, however busy the user's loop is."""

import logging
import math
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import grpc

from trisafed.client.connection import Closed, Connection
from trisafed.common.dialling import HEARTBEAT_SECONDS
from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import TensorSpec
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.protocol import spec_to_proto

log = logging.getLogger("trisafed")

_GOODBYE_SECONDS = 5
_SPELL_SECONDS = 0.5
_SHORTEST_STAY_SECONDS = 0.5  # a server with a full disk welcomes a client, and then breaks off


class Inbox:
    """A queue that is waited on in short spells, since Ctrl-C ends no such wait on Windows."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[pb.ServerMessage | Exception] = queue.SimpleQueue()
        self.put = self._queue.put

    def get(self, timeout: float | None) -> pb.ServerMessage | Exception:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > _SPELL_SECONDS:
            with suppress(queue.Empty):
                return self._queue.get(timeout=_SPELL_SECONDS)
        return self._queue.get(timeout=max(0, left))


class Link:
    """`inbox` gets the Welcome, then each new Task and Evaluate, and last a Finish or an error."""

    def __init__(
        self,
        connection: Connection,
        specs: Sequence[TensorSpec],
        evaluates: bool,
        fetch_final: Callable[[int], None],
    ) -> None:
        self.inbox = Inbox()
        self.finished = threading.Event()
        self.failure: Exception | None = None
        self._connection, self._fetch_final = connection, fetch_final
        tensors = map(spec_to_proto, specs)
        self._hello = pb.Hello(session=secrets.token_hex(8), tensors=tensors, evaluates=evaluates)
        self._lock = threading.Lock()
        self._outbox: queue.SimpleQueue[pb.ClientMessage | None] = queue.SimpleQueue()
        self._standing: dict[str, pb.ClientMessage] = {}  # to repeat after a reconnection
        self._run: str | None = None
        self._last_task = 0
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._keep_open, name="trisafed", daemon=True)
        self._thread.start()

    def send(self, message: pb.ClientMessage) -> None:
        with self._lock:
            if (kind := message.WhichOneof("kind")) in ("report", "skip"):
                self._standing[kind] = message
            self._outbox.put(message)

    def note_receipt(self, header: pb.UpdateChunk.Header) -> None:
        with self._lock:
            self._standing["report"] = pb.ClientMessage(report=header.report)
            # This means nothing to the server, unless a backup from before the update is restored.
            self._standing["skip"] = pb.ClientMessage(skip=pb.Skip(task=header.task))

    def leave(self, wait: bool) -> None:
        """End the stream after what is queued. With `wait`, see that it gets there."""
        with self._lock:
            self._leaving.set()
            self._outbox.put(None)
        if wait:
            self._thread.join(_GOODBYE_SECONDS)

    def _keep_open(self) -> None:
        try:
            while not self._leaving.is_set() and not self.finished.is_set():
                replies = self._connection.persist(self._join)
                rejoin_at = time.monotonic() + _SHORTEST_STAY_SECONDS
                try:
                    for data in replies:
                        self._handle(pb.ServerMessage.FromString(data))
                except grpc.RpcError as error:
                    self._connection.diagnose(error)
                    self._leaving.wait(max(0, rejoin_at - time.monotonic()))
        except Closed:
            pass
        except Exception as error:
            if isinstance(error, TrisaFedError):  # this thread's frames would bury the message
                error.__traceback__ = None
            self.failure = error
            self.inbox.put(error)
            self._connection.close()  # ends any transfer that the loop is retrying
        finally:
            self._outbox.put(None)

    def _join(self) -> Iterator[bytes]:
        with self._lock:
            if self._leaving.is_set():
                raise Closed
            self._outbox.put(None)  # frees gRPC's thread for the stream before
            self._outbox = queue.SimpleQueue()
            outbox = self._outbox
            for message in (pb.ClientMessage(hello=self._hello), *self._standing.values()):
                outbox.put(message)
        replies = self._connection.activate(self._requests(outbox))
        first = pb.ServerMessage.FromString(next(replies))
        if self._run is None:
            self._run = first.welcome.run
            self.inbox.put(first)
        elif self._run != first.welcome.run:
            raise TrisaFedError(
                "the server now holds another run; start this client again to join it"
            )
        log.info("joined %s as %s", self._connection.address, first.welcome.name)
        return replies

    def _requests(self, outbox: queue.SimpleQueue[pb.ClientMessage | None]) -> Iterator[bytes]:
        while True:
            try:
                if (message := outbox.get(timeout=HEARTBEAT_SECONDS)) is None:
                    return
                yield message.SerializeToString()
            except queue.Empty:
                if self._connection.is_downloading:
                    yield pb.ClientMessage(probe=pb.Probe()).SerializeToString()

    def _handle(self, message: pb.ServerMessage) -> None:
        match message.WhichOneof("kind"):
            case "probe":
                self.send(pb.ClientMessage(probe=pb.Probe()))
            # A lower id is news too: a power cut or a restored backup can reopen an earlier task.
            case "task" if message.task.id != self._last_task:
                self._last_task = message.task.id
                self.inbox.put(message)
            case "evaluate":
                self.inbox.put(message)
            case "finish":
                # Fetched here, so that the server need not wait for a long task that is void.
                self.finished.set()
                self._fetch_final(message.finish.round)
                self.inbox.put(message)
                if not self._hello.evaluates:
                    self.leave(wait=False)
