"""An HTTP server on which no caller can take much time, memory or many threads."""

import io
import logging
import socket
import socketserver
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from trisafed.common.addresses import host_of, port_of

log = logging.getLogger("trisafed")

MOST_CONNECTIONS = 32
_LONGEST_SECONDS = 15
_ACCEPTS_A_SECOND = 100
_REQUEST_BYTES = 2**15  # browsers send the cookies of all else on localhost


class RequestStream(io.RawIOBase):
    """Ends after the bytes that a request may have."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._left = connection, _REQUEST_BYTES

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left:
            raise ConnectionAbortedError("the request is too long")
        count = self._connection.recv_into(buffer, min(len(buffer), self._left))
        self._left -= count
        return count


class BoundedServer(socketserver.ThreadingTCPServer):
    """When it is full the oldest connection goes, so idle ones cannot keep a real caller out."""

    daemon_threads, block_on_close = True, False
    allow_reuse_address = sys.platform != "win32"  # there it would let two servers share a port
    request_queue_size = 64

    def __init__(self, address: str, handler: type[socketserver.BaseRequestHandler]) -> None:
        host = host_of(address)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._deadlines: dict[socket.socket, float] = {}  # oldest first
        self._lock = threading.Lock()
        super().__init__((host.strip("[]"), int(port_of(address))), handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._lock:
            self._deadlines[request] = time.monotonic() + _LONGEST_SECONDS
        super().process_request(request, client_address)
        time.sleep(1 / _ACCEPTS_A_SECOND)

    def service_actions(self) -> None:
        with self._lock:
            for connection, deadline in list(self._deadlines.items()):
                if len(self._deadlines) <= MOST_CONNECTIONS and time.monotonic() < deadline:
                    return
                del self._deadlines[connection]
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def is_open(self, connection: socket.socket) -> bool:
        return connection in self._deadlines

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._deadlines.pop(request, None)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a caller may hang up at any time
            log.exception("the dashboard failed to answer")
