"""Logs as one JSON object a line."""

import json
import logging
from datetime import UTC, datetime
from typing import Any, Self


class Told(str):
    """A sentence for the text log, with the figures behind it for the JSON log."""

    fields: dict[str, Any]

    def __new__(cls, text: str, fields: dict[str, Any]) -> Self:
        told = super().__new__(cls, text)
        told.fields = fields
        return told


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record.msg, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return strict_json(line)


def strict_json(value: object) -> str:
    """With null for what JSON cannot hold, such as the score of a model that has diverged."""
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return strict_json(json.loads(json.dumps(value), parse_constant=lambda _: None))


def log_as_json() -> None:
    """Turns the handlers of the `trisafed` logger to JSON. Without any, it logs to stderr."""
    log = logging.getLogger("trisafed")
    if not log.handlers:
        log.handlers, log.propagate = [logging.StreamHandler()], False
        log.setLevel(logging.INFO)
    for handler in log.handlers:
        handler.setFormatter(JsonFormatter())
