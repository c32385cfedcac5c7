"""Asking a dashboard, and records of runs that never ran."""

import json
from contextlib import closing
from urllib.request import ProxyHandler, Request, build_opener

from tests.harness import PATIENCE, wait_for
from trisafed.common.settings import Settings
from trisafed.server.storage.database import Database


def get(url, path="", token=None):
    """`url` is as it was printed. Its token goes as a bearer token, unless another is given."""
    base, _, own = url.partition("?token=")
    token = own if token is None else token
    request = Request(base + path, headers={"Authorization": f"Bearer {token}"} if token else {})
    with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE) as answer:
        return answer.read().decode()


def view(url, query=""):
    """What the page shows, once the history has been read."""
    return wait_for(lambda: (seen := json.loads(get(url, f"api/run?{query}")))["complete"] and seen)


def dashboard_of(lab, state):
    command = lab.run("dashboard", state)
    return wait_for(lambda: command.out.strip() or (not command.is_alive and command.log))


def share(client, weight=1, **fields):
    usual = {"task": 0, "examples": 10, "staleness": 0, "deep": True, "bytes": 100, "shrink": {}}
    return usual | {"client": client, "weight": weight} | fields


def rollback(to):
    return {"shares": [], "cause": f"rollback to round {to}", "restores": to}


def url_of(server):
    return server.wait_for_log(r"dashboard: ([^\s\"]+)")[1]


def write_run(state, rounds, clients=(), **sections):
    """Each round is a dict of the fields that matter, perhaps a `score`, and its other fields as
    `scored`.

    A round takes a second. The model has 400 shallow bytes, and deep layers of 600 and 3,000.
    """

    def group(name, size, deep):
        slots = [{"tensor": {"name": f"{name}.weight", "shape": [size], "dtype": "float32"}}]
        return {"role": "trained", "dtype": "float32", "deep": deep, "slots": slots}

    state.mkdir(exist_ok=True)
    with closing(Database(state, create=True)) as database, database.transaction(durable=False):
        database.set("run", "0123456789abcdef")
        database.set("settings", Settings().model_dump(mode="json") | sections)
        database.set(
            "layout", [group("a", 100, False), group("b", 150, True), group("c", 750, True)]
        )
        usual = {"state": "idle", "examples": 10, "sre": None, "updates": 0, "discarded": 0}
        database.set_clients(usual | {"last_round": None, "error": None} | c for c in clients)
        for number, fields in enumerate(rounds, 1):
            when = {"round": number, "seconds": number}
            if score := fields.get("score"):
                record = when | {"source": "server", "examples": 100, "metrics": score}
                record |= fields.get("scored", {})
                database.add_score(record["source"], number, json.dumps(record))
            if "restores" in fields:
                database.set("undone", number - 1)
            closed = when | {"at": number, "cause": "count", "damping": 1, "activated": []}
            closed |= {"metrics": {}, "bytes_up": 100 * number, "bytes_down": 300 * number}
            database.add_round(number, json.dumps(closed | {"shares": [share("a")]} | fields))
    return state
