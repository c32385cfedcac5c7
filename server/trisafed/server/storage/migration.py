"""What formats 1 and 2 stored, in today's terms. Readers need this too, and write nothing."""

import json
from typing import Any

_RETIRED_SETTINGS = ("weighting.balance", "optimizer.pace_stale", "averaging.catch_up")

# Format 1 did not store its defaults. These differ from today's.
FORMAT_1_DEFAULTS = {
    "schedule.concurrency": 12,
    "selection.name": "sre_waiting",
    "layers.phase": 3,
    "layers.warmup": 100,
    "weighting.information": "entropy",
    "optimizer.name": "fedavg",
    "optimizer.momentum": 0,
    "averaging.decay": 0.8,
    "wire.upload": "int4",
    "wire.download": "int8",
    "train.label_prior": True,
}


def upgraded_settings(values: dict[str, Any]) -> dict[str, Any]:
    if values.get("weighting.damping") == "unusual":
        values = values | {"weighting.damping": "always"}
    return {key: value for key, value in values.items() if key not in _RETIRED_SETTINGS}


def upgraded_state(state: dict[str, Any]) -> dict[str, Any]:
    if "trained" in state:
        return state
    members = {n: m | {"first_norms": m.get("peaks", {})} for n, m in state["members"].items()}
    return state | {
        "members": members,
        "examples": sum(member["examples"] for member in members.values()),
        "trained": sum(member["examples"] * member["updates"] for member in members.values()),
    }


def upgraded_record(stored: str) -> dict[str, Any]:
    """A fact, or a round of the history. A round's step had two factors."""
    record: dict[str, Any] = json.loads(stored)
    if "coverage" in record:
        record["damping"] *= record.pop("coverage")
    return record
