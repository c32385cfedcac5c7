"""The channel to the server, and calls that outlast its absences."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import grpc
from filelock import FileLock
from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_random_exponential

from trisafed.client.memory import Acquaintance, claim_device_secret
from trisafed.common.addresses import is_loopback, port_of
from trisafed.common.dialling import cause_of, details_of, dial, tls_mismatch
from trisafed.common.errors import NameTaken, Refused, TrisaFedError, Unauthorized
from trisafed.common.invite import Invite
from trisafed.common.protocol import (
    DEVICE_HEADER,
    NAME_HEADER,
    SERVICE,
    channel_options,
    check_name,
)

log = logging.getLogger("trisafed")

T = TypeVar("T")

_FINAL: dict[grpc.StatusCode, type[TrisaFedError]] = {
    grpc.StatusCode.INVALID_ARGUMENT: Refused,
    grpc.StatusCode.UNAUTHENTICATED: Unauthorized,
    grpc.StatusCode.ALREADY_EXISTS: NameTaken,
}
_REMINDER_SECONDS = 60


class Closed(Exception):
    """The connection was closed from this side."""


class Connection:
    def __init__(
        self,
        server: str | Path,
        insecure: bool,
        name: str | None,
        state: Path,
        give_up_after: float,
    ) -> None:
        self._give_up_after = give_up_after
        self._invite: Invite | None = None
        self._device_lock: FileLock | None = None
        self._state = state
        self.is_downloading = False
        if insecure:
            if not name:
                raise TrisaFedError("without an invite, a client needs a name")
            self.address, self._name = str(server), check_name(name)
        else:
            self._invite = _read_invite(Path(server), name)
            self.address = self._invite.address
        self._acquaintance = Acquaintance(state, self._invite)

    def open(self) -> None:
        options: list[tuple[str, Any]] = [
            *channel_options(ping_seconds=15, answer_seconds=30),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.enable_retries", 0),  # ours suffice, and gRPC's would buffer each upload
            ("grpc.use_local_subchannel_pool", 1),  # clients in one process do not share a socket
        ]
        self._closed = threading.Event()
        self._channel = dial(self.address, self._invite, options)
        self._headers: list[tuple[str, str | bytes]]
        if (invite := self._invite) is None:
            self._headers = [(NAME_HEADER, self._name.encode())]
            return
        self._headers = [("authorization", f"Bearer {invite.secret}")]
        if invite.fleet:
            secret, self._device_lock = claim_device_secret(self._state, invite.secret)
            self._headers.append((DEVICE_HEADER, secret))

    def close(self) -> None:
        self._closed.set()
        self._channel.close()
        if self._device_lock:
            self._device_lock.release()

    def activate(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        return self._call(self._channel.stream_stream, "Activate", requests)  # type: ignore[no-any-return]

    def pull(self, request: bytes) -> Iterator[bytes]:
        self.is_downloading = True
        try:
            yield from self._call(self._channel.unary_stream, "PullModel", request)
        finally:
            self.is_downloading = False

    def push(self, chunks: Iterator[bytes]) -> bytes:
        first, second = next(chunks), next(chunks, None)
        if second is None:  # the same on the wire, but gRPC starts no thread for it
            return self._call(self._channel.unary_unary, "PushUpdate", first)  # type: ignore[no-any-return]
        return self._call(self._channel.stream_unary, "PushUpdate", chain([first, second], chunks))  # type: ignore[no-any-return]

    def push_in_turn(self, chunks: Iterator[bytes]) -> bytes:
        """The pieces follow once the server has answered the header, which comes alone."""
        answered = threading.Event()

        def requests() -> Iterator[bytes]:
            yield next(chunks)
            answered.wait()
            yield from chunks

        call = self._call(
            lambda path: self._channel.stream_unary(path).future, "PushUpdate", requests()
        )
        try:
            call.initial_metadata()
            answered.set()
            return call.result()  # type: ignore[no-any-return]
        finally:
            call.cancel()
            answered.set()

    def agree(self, request: bytes) -> bytes:
        return self._call(self._channel.unary_unary, "AgreeOnData", request)  # type: ignore[no-any-return]

    def _call(self, kind: Callable[[str], Any], method: str, request: object) -> Any:
        try:
            return kind(f"/{SERVICE}/{method}")(request, metadata=self._headers)
        except ValueError as error:  # how gRPC says that the channel is closed
            raise Closed from error

    def persist(self, attempt: Callable[[], T]) -> T:
        """Try until it works, the server refuses, or it has been unreachable for too long."""
        unreachable_since = last_said = None
        said = ""

        def after_failure(state: RetryCallState) -> None:
            nonlocal unreachable_since, last_said, said
            error = state.outcome.exception() if state.outcome else None
            assert isinstance(error, grpc.RpcError)
            now, trouble = time.monotonic(), self.diagnose(error)
            if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
                unreachable_since = None
            elif now - (unreachable_since := unreachable_since or now) >= self._give_up_after:
                raise TrisaFedError(f"gave up after {self._give_up_after:g} s: {trouble}")
            if trouble != said or now - (last_said or 0) >= _REMINDER_SECONDS:
                log.warning("%s; trying again", trouble)
                said, last_said = trouble, now

        closed = self._closed

        def sleep(seconds: float) -> None:
            if closed.wait(seconds):
                raise Closed

        retrying = Retrying(
            retry=retry_if_exception_type(grpc.RpcError),
            wait=wait_random_exponential(multiplier=0.1, max=2),
            before_sleep=after_failure,
            sleep=sleep,
        )
        result = retrying(attempt)
        self._acquaintance.note_meeting()
        if said:  # as loud as the trouble, or a script's last word would be "trying again"
            log.warning("got through to the server at %s", self.address)
        return result

    def diagnose(self, error: grpc.RpcError) -> str:
        """The trouble in words. Raises if trying again cannot help."""
        if self._closed.is_set():
            raise Closed
        details = details_of(error)
        if stranger := self._stranger(error):
            if not self._acquaintance.has_met:
                raise stranger from None
            return f"{stranger}; it was reached before, so a sign-in page may be in the way"
        if error.code() in _FINAL:
            raise _FINAL[error.code()](details) from None
        if error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
            if "larger than max" in details:
                raise Refused(f"a message is over the limit of 4 MiB ({details})") from None
            self._acquaintance.note_meeting()
            return details
        cause = cause_of(error, self.address)
        return f"cannot reach the server at {self.address} ({cause}{self._advice(cause)})"

    def _stranger(self, error: grpc.RpcError) -> TrisaFedError | None:
        """The mistake, if what has answered is not this client's server."""
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            return TrisaFedError(f"{self.address} is not a TrisaFed server of this version")
        if mismatch := tls_mismatch(error):
            return Unauthorized(f"the server at {self.address} {mismatch}")
        return None

    def _advice(self, cause: str) -> str:
        """The likely mistake, if this address has never worked."""
        if self._acquaintance.has_met:
            return ""
        if "Connection refused" not in cause and not self._invite:
            return "; unless it runs with --insecure, an invite is needed"
        if self._invite and is_loopback(self.address):
            return "; if it is on another machine, correct `address` in the invite"
        if is_loopback(self.address):
            return ""
        return "; check the address, the server's --listen, and any firewall or proxy"


def _read_invite(path: Path, name: str | None) -> Invite:
    if not path.exists() and port_of(str(path)).isdecimal():
        raise TrisaFedError(
            f"'{path}' is an address, not an invite file. To join without an invite, give"
            " insecure=True and a name"
        )
    invite = Invite.load(path)
    if name not in (None, invite.name):
        raise Unauthorized(f"{path} is the invite of '{invite.name}', not of '{name}'")
    return invite
