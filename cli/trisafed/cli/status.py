"""`trisafed status`, for people."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from trisafed.common.text import byte_count, metric_list
from trisafed.server.observing.causes import describe_silence
from trisafed.server.observing.record import describe_privacy
from trisafed.server.rules.facts import PAUSED

_COLUMNS = (
    "name",
    "state",
    "examples",
    "task_seconds",
    "speed",
    "sre",
    "updates",
    "discarded",
    "last_round",
)


def render_status(status: Mapping[str, Any]) -> str:
    if status["ended"]:
        state = f"over: {status['ended']}"
    elif status["awaiting"] == PAUSED:
        state = "paused, until `trisafed resume`"
    elif status["running"]:
        state = f"running, waiting for {status['awaiting']}"
    else:
        state = "stopped; start the server on this folder to resume"
    silence = [describe_silence(status["silent_seconds"])] if status["silent_seconds"] else []
    facts = [
        ("run", state),
        *(
            ("" if number else "cause", cause)
            for number, cause in enumerate(silence + status["causes"])
        ),
        ("round", f"{status['round']}, after {status['seconds']:.0f} s"),
        (
            "traffic",
            f"{byte_count(status['bytes_up'])} up, {byte_count(status['bytes_down'])} down",
        ),
    ]
    if status["ended"]:
        facts.append(("delivered", f"the model of round {status['delivered_round']}"))
    if status["epsilon"] is not None:
        facts.append(("privacy", describe_privacy(status["epsilon"], status["epsilon_budget"])))
    for title, score in {**status["scores"], "best": status["best"]}.items():
        if score:
            name = "best" if title == "best" else f"score on {title}"
            facts.append((name, f"{metric_list(score['metrics'])} (round {score['round']})"))
    if status["training_metrics"]:
        facts.append(("training", metric_list(status["training_metrics"])))
    header = (*(column.replace("_", " ") for column in _COLUMNS), "last error")
    rows = [(*(_cell(c[column]) for column in _COLUMNS), _error(c)) for c in status["clients"]]
    return _align([*facts]) + "\n\n" + (_align([header, *rows]) if rows else "no clients yet")


def _error(client: Mapping[str, Any]) -> str:
    if not (client["error"] and client["error_time"]):
        return _cell(client["error"])
    when = f"{datetime.fromtimestamp(client['error_time']):%Y-%m-%d %H:%M:%S}"
    return f"{when}{', since recovered' * client['recovered']}: {client['error']}"


def _cell(value: object) -> str:
    if isinstance(value, float) and value >= 100:
        return f"{value:.0f}"
    return "-" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)


def _align(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
