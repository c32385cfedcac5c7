"""A run as it stands, read from its folder whether or not the server is up."""

from contextlib import closing
from pathlib import Path
from typing import Any

from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder


def read_status(state: Path) -> dict[str, Any]:
    with closing(Database(state)) as database, database.transaction(durable=False):
        last = database.last_round() or {}
        live = database.get("live") or {"awaiting": "", "clients": []}
        clients = database.clients()
        ended, best = database.get("ended"), database.get("best")
        deployed = best["round"] if ended and ended["deliver_best"] else last.get("round", 0)
        scores = {source: database.score(source, deployed) for source in ("server", "clients")}
    score = scores["server"] or scores["clients"]
    running = Folder(state).is_served()
    return {
        "running": running,
        "ended": ended["reason"] if ended else None,
        "awaiting": live["awaiting"] if running else "",
        "round": last.get("round", 0),
        "seconds": last.get("seconds", 0),
        "bytes_up": last.get("bytes_up", 0),
        "bytes_down": last.get("bytes_down", 0),
        "metrics": score["metrics"] if score else {},
        "training_metrics": last.get("metrics", {}),
        "scores": scores,
        "best": best,
        "clients": [client | ({} if running else {"state": "away"}) for client in clients],
    }
