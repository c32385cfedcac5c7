"""The dashboard and the Prometheus metrics, over HTTP, for those who hold the token."""

import hashlib
import hmac
import io
import re
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from pydantic import ValidationError

from trisafed.common.addresses import host_of, port_of
from trisafed.common.errors import TrisaFedError
from trisafed.common.files import write_private
from trisafed.server.observing.connections import BoundedServer, RequestStream
from trisafed.server.observing.dashboard import Dashboard, Query
from trisafed.server.observing.logs import strict_json
from trisafed.server.observing.viewers import Viewers

_TOKEN_FILE = "dashboard.token"
# No service is registered for these, and Linux gives none of them to outgoing connections.
_OWN_PORTS = range(61_000, 65_536)
_PORTS_TRIED = 5
_BURST_SECONDS = 5  # of processor time, which reading a long history for the first time takes
_TEXT = "text/plain; charset=utf-8"
_STATIC = Path(__file__).with_name("static")
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self';"
    " img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none';"
    " frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def token_of(state: Path, keep: bool) -> str:
    """The folder's own. If it has none, a new one, which lasts only if it is to be kept."""
    with suppress(OSError, ValueError):
        if re.fullmatch(r"[\w-]{16,}", token := (state / _TOKEN_FILE).read_text("ascii").strip()):
            return token
    token = secrets.token_urlsafe(24)
    if keep:
        write_private(state / _TOKEN_FILE, token + "\n")
    return token


def _addresses(address: str, token: str) -> Iterator[str]:
    """For port 0, first those that follow from the token, so that a restart keeps the URL."""
    for attempt in range(0 if int(port_of(address)) else _PORTS_TRIED):
        number = int.from_bytes(hashlib.sha256(f"{attempt} {token}".encode()).digest())
        yield f"{host_of(address)}:{_OWN_PORTS[number % len(_OWN_PORTS)]}"
    yield address


class Web(BoundedServer):
    """Reads the record for one caller at a time, and for at most `share` of the time."""

    def __init__(self, state: Path, address: str, token: str, share: float = 1) -> None:
        self._state, self.token, self._share = state, token, share
        self.files = {
            f"/{path.relative_to(_STATIC).as_posix()}": path
            for path in _STATIC.rglob("*")
            if path.suffix in _TYPES
        }
        self._dashboard = Dashboard(state)
        self.turn, self.viewers = threading.Lock(), Viewers()
        self._rests_until = -float("inf")
        for candidate in _addresses(address, token):
            try:
                super().__init__(candidate, _Handler)
                break
            except OSError as error:
                trouble = error
        else:
            raise TrisaFedError(f"the dashboard cannot listen on {address}: {trouble}")
        host = host_of(address)
        host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
        self.url = f"http://{host}:{self.server_address[1]}/?token={token}"

    def render_view(self, query: Query, is_closed: bool) -> bytes:
        return strict_json(self._dashboard.view(query, is_closed)).encode()

    @cached_property
    def render_metrics(self) -> Callable[[], bytes]:
        from trisafed.server.observing.prometheus import Metrics  # most runs are never scraped

        return Metrics(self._state).render

    def pace(self, work: Callable[[], bytes]) -> bytes:
        time.sleep(max(0, self._rests_until - time.monotonic()))
        began = time.thread_time()
        try:
            return work()
        finally:
            rested = max(self._rests_until, time.monotonic() - _BURST_SECONDS / self._share)
            self._rests_until = rested + (time.thread_time() - began) / self._share


class _Handler(BaseHTTPRequestHandler):
    server: Web

    def setup(self) -> None:
        super().setup()
        self.rfile.close()
        self.rfile = io.BufferedReader(RequestStream(self.connection))

    def do_GET(self) -> None:
        web, (path, _, text) = self.server, self.path.partition("?")
        query = dict(parse_qsl(text))
        bearer = self.headers.get("Authorization", "").partition(" ")[2]
        # The page has a header of its own, since a proxy's login may need the usual one.
        token = query.get("token") or self.headers.get("TrisaFed-Token") or bearer
        if file := web.files.get(path):  # the same for every run
            self._send(HTTPStatus.OK, _TYPES[file.suffix], file.read_bytes())
        elif not hmac.compare_digest(token.encode(errors="replace"), web.token.encode()):
            advice = f"Open the URL that trisafed printed, or send {_TOKEN_FILE} as a bearer token."
            self._send(HTTPStatus.UNAUTHORIZED, _TEXT, advice.encode())
        elif path == "/":
            page = (_STATIC / "index.html").read_bytes()
            self._send(HTTPStatus.OK, "text/html; charset=utf-8", page)
        elif path == "/metrics":
            self._send_read("text/plain; version=0.0.4; charset=utf-8", web.render_metrics)
        elif path == "/api/run":
            self._send_view(query)
        else:
            self._send(HTTPStatus.NOT_FOUND, _TEXT, b"There is no such page.")

    def _send_view(self, fields: dict[str, str]) -> None:
        try:
            query = Query.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            self._send(HTTPStatus.BAD_REQUEST, _TEXT, f"{first['loc'][0]}: {first['msg']}".encode())
            return
        is_closed = self.server.viewers.admit(query.viewer, query.wait)
        self._send_read("application/json", lambda: self.server.render_view(query, is_closed))
        if is_closed:
            self.server.viewers.dismiss(query.viewer)

    def _send_read(self, kind: str, work: Callable[[], bytes]) -> None:
        # A thread whose caller was cut off must not stay in the queue.
        while not self.server.turn.acquire(timeout=0.1):
            if not self.server.is_open(self.connection):
                return
        try:
            answer = HTTPStatus.OK, kind, self.server.pace(work)
        except (TrisaFedError, OSError, sqlite3.DatabaseError) as error:
            answer = HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, str(error).encode(errors="replace")
        finally:
            self.server.turn.release()
        self._send(*answer)

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response_only(status)
        for name, value in (_HEADERS | {"Content-Type": kind, "Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        if status is HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A request's line can hold the token."""
