"""The gRPC server: its port, TLS and limits, and the services on it."""

import asyncio
import logging
import socket
import ssl
from pathlib import Path

import grpc
from google.protobuf.json_format import MessageToDict, ParseDict
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from pydantic import ValidationError

from trisafed.common import settings as config
from trisafed.common.addresses import host_of, is_loopback, port_of
from trisafed.common.data.schema import SiteSummary
from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.framing import parse
from trisafed.common.invite import Entrance
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.protocol import SERVICE, channel_options
from trisafed.server.host import Host
from trisafed.server.network.access import Access
from trisafed.server.network.certificates import SERVER_NAME, Authority
from trisafed.server.network.gate import Context, Gate
from trisafed.server.network.health import Health
from trisafed.server.network.presence import Presence
from trisafed.server.network.transfers import Transfers
from trisafed.server.worker import Worker

log = logging.getLogger("trisafed")

_EVERY_INTERFACE = ("0.0.0.0", "[::]")


class Listener:
    def __init__(self, settings: config.Settings) -> None:
        self._limits = limits = settings.limits
        pending = min(3 * limits.connections + 1000, 2**30)
        self._server = grpc.aio.server(
            options=[
                *channel_options(limits.silence_seconds / 3, limits.silence_seconds * 2 / 3),
                ("grpc.so_reuseport", 0),  # or a second server would share the port unnoticed
                ("grpc.http2.min_ping_interval_without_data_ms", 5000),
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.max_concurrent_streams", 16),
                # Beyond the limit on clients, so that those over it can be told why.
                ("grpc.max_allowed_incoming_connections", min(2 * limits.connections + 16, 2**30)),
                # A round can open with a call from every client. gRPC cancels those beyond 1,000.
                ("grpc.server.max_pending_requests", pending),
                ("grpc.server.max_pending_requests_hard_limit", pending),
                ("grpc.max_connection_idle_ms", 60_000),
                ("grpc.server_handshake_timeout_ms", 30_000),
            ]
        )
        self.access: Access | None = None
        self._chores: list[asyncio.Task[None]] = []
        server = settings.server
        host = host_of(server.listen)
        if server.insecure:
            self.address = f"{host}:{self._bind(server.listen, None)}"
        else:
            self.address = self._bind_with_tls(server, host)
        self.gate = Gate(self.access, limits)

    def _bind(self, address: str, credentials: grpc.ServerCredentials | None) -> int:
        try:
            if credentials is None:
                return self._server.add_insecure_port(address)
            return self._server.add_secure_port(address, credentials)
        except RuntimeError:
            raise TrisaFedError(
                f"cannot listen on {address}: the port is in use, or the address is not this"
                " machine's; choose another with --listen"
            ) from None

    def _bind_with_tls(self, server: config.Server, host: str) -> str:
        public_host = host_of(server.advertise or server.listen)
        if public_host in _EVERY_INTERFACE:
            if server.advertise:
                raise TrisaFedError(
                    f"devices cannot dial {server.advertise}; give --advertise the name or address"
                    " by which they know this machine"
                )
            public_host = socket.gethostname()
        if server.certificate and server.key:
            pair = _read_certificate(server.certificate, server.key)
            trusted = server.authority.read_text("utf-8") if server.authority else None
            server_name = None
        else:
            authority = Authority(server.state)
            pair = authority.issue([public_host, "localhost", "127.0.0.1", "::1"])
            trusted, server_name = authority.certificate, SERVER_NAME
        port = self._bind(server.listen, grpc.ssl_server_credentials([pair]))
        self.access = Access(server.state, create=True)
        address = server.advertise or f"{public_host}:{port}"
        bound = f"{host}:{port}"
        _log_reach(bound, address, is_guess=not server.advertise and address != bound)
        self.access.set_entrance(
            Entrance(address=address, authority=trusted, server_name=server_name)
        )
        return bound

    async def start(self, host: Host, worker: Worker) -> None:
        presence = Presence(self.gate, host, worker, self._limits)
        transfers = Transfers(self.gate, presence, host, worker, self._limits)

        async def agree_on_data(data: bytes, context: Context) -> bytes:
            async with self.gate.admit(context) as call:
                summary = await worker.call(_read_summary, data)
                schema = await worker.call(host.describe, call.name, summary)
            return ParseDict(schema.model_dump(), pb.DataDescription()).SerializeToString()

        # The handlers take and give bytes, so that a version is serialised once for all who pull.
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Activate": grpc.stream_stream_rpc_method_handler(presence.activate),
            "PullModel": grpc.unary_stream_rpc_method_handler(transfers.pull),
            "PushUpdate": grpc.stream_unary_rpc_method_handler(transfers.push),
            "AgreeOnData": grpc.unary_unary_rpc_method_handler(agree_on_data),
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE, handlers)]
        )
        checks = Health(lambda: host.can_store() and not self.gate.is_failing)
        await checks.refresh()
        health_pb2_grpc.add_HealthServicer_to_server(checks.servicer, self._server)
        names = (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, self._server)
        await self._server.start()
        self._chores = list(map(asyncio.create_task, (self.gate.sweep(), checks.watch())))

    async def stop(self) -> None:
        for chore in self._chores:
            chore.cancel()
        self.gate.close()
        await self._server.stop(grace=1)
        if self.access:
            self.access.close()


def _log_reach(bound: str, invited: str, is_guess: bool) -> None:
    """Only the server can tell why a device on another machine will be refused."""
    everywhere = f"--listen 0.0.0.0:{port_of(bound)}"
    if is_guess:
        log.info("invites point to %s; if devices do not know that name, give --advertise", invited)
    elif not is_loopback(bound):
        log.info("invites point to %s", invited)
    elif is_loopback(invited):
        log.info("only this machine can join; for others, give %s and --advertise", everywhere)
    else:
        log.warning(
            "invites point to %s, but only this machine can reach %s; unless a proxy or tunnel"
            " leads there, give %s",
            invited,
            bound,
            everywhere,
        )


def _read_certificate(certificate: Path, key: Path) -> tuple[bytes, bytes]:
    try:
        # gRPC reports a bad pair as a port that it cannot bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        return key.read_bytes(), certificate.read_bytes()
    except OSError as error:
        raise TrisaFedError(
            f"{certificate} and {key} are not a PEM certificate and its unencrypted key: {error}"
        ) from error


def _read_summary(data: bytes) -> SiteSummary:
    try:
        return SiteSummary.model_validate(MessageToDict(parse(data, pb.DataDescription)))
    except ValidationError as error:
        first = error.errors()[0]
        raise Refused(f"the description's {first['loc'][0]}: {first['msg']}") from None
