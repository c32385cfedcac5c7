"""A run as it stands, read from its folder whether or not the server is up."""

from pathlib import Path
from typing import Any

from trisafed.server.observing.causes import causes
from trisafed.server.observing.record import read


def read_status(state: Path) -> dict[str, Any]:
    with read(state) as record:
        last, scores = record.last, record.latest_scores
        score = scores["server"] or scores["clients"]
        return {
            "running": record.running,
            "ended": record.ended["reason"] if record.ended else None,
            "awaiting": record.awaiting,
            "silent_seconds": record.silence,
            "causes": causes(record),
            "round": record.round,
            "delivered_round": record.deployed if record.ended else None,
            "seconds": last.get("seconds", 0),
            "bytes_up": last.get("bytes_up", 0),
            "bytes_down": last.get("bytes_down", 0),
            "epsilon": last.get("epsilon"),
            "epsilon_budget": record.setting("privacy.epsilon"),
            "metrics": score["metrics"] if score else {},
            "training_metrics": last.get("metrics", {}),
            "scores": scores,
            "best": record.best,
            "clients": record.clients,
        }
