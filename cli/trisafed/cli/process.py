"""How a command's process logs, fails and stops."""

import io
import logging
import signal
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trisafed.common.errors import TrisaFedError
from trisafed.server.observing.logs import JsonFormatter, log_as_json


def write_any_text() -> None:
    """Files and pipes get UTF-8, whatever the code page. A terminal gets what it can show."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            # A file name that the locale cannot decode goes to stdout as the bytes that it is.
            keeps_bytes = stream is sys.stdout and encoding == "utf-8"
            errors = "surrogateescape" if keeps_bytes else "backslashreplace"
            stream.reconfigure(encoding=encoding, errors=errors)


def log_to(handler: logging.Handler) -> None:
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("trisafed")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


def log_as(form: str) -> None:
    if form == "json":
        log_as_json()


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """A mistake of the user's, or trouble with a file, ends the process with one message."""
    try:
        yield
    except (TrisaFedError, OSError, sqlite3.DatabaseError) as error:
        log = logging.getLogger("trisafed")
        if any(isinstance(handler.formatter, JsonFormatter) for handler in log.handlers):
            log.error("%s", error)
            sys.exit(1)
        sys.exit(f"error: {error}")


def exit_cleanly_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def allow_many_connections() -> None:
    if sys.platform != "win32":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS reports a limit that it does not grant
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
