"""A real run, seen through its port, its logs, its curves and its history."""

import csv
import json
import socket
import sys
from contextlib import ExitStack, suppress
from urllib.error import HTTPError
from urllib.parse import urlsplit

import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from tests.harness import PATIENCE, wait_for
from tests.models import adding, three
from tests.observing.test_record import samples
from tests.watching import dashboard_of, get, url_of, view, write_run
from trisafed.cli.main import main
from trisafed.server.observing.connections import MOST_CONNECTIONS


def points(logs, tag):
    (path,) = logs.rglob("*tfevents*")
    events = LegacyEventFileLoader(str(path)).Load()
    return [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == tag]


def refusal(*arguments, **keywords):
    with pytest.raises(HTTPError) as caught:
        get(*arguments, **keywords)
    return caught.value.code


def test_every_output_tells_the_same_story_across_a_restart(lab):
    logs = lab.folder / "logs"
    settings = {"observe.tensorboard": logs, "observe.log": "json"}
    first = lab.server(three, "--preset", "fedavg", "--rounds", 3, settings=settings)

    def take_part(server):
        def work(task, model):
            adding(1, metrics={"loss": 8 / 2**task.round})(task, model)

        server.client("a", three, work, evaluate=lambda m: (1, {"height": m.w[0].item()})).result()

    take_part(first)
    assert first.wait() == 0
    (events,) = logs.rglob("*tfevents*")
    events.write_bytes(events.read_bytes()[:-7])  # as a kill leaves it
    second = first.restart("--rounds", 5, "--keep-serving")
    take_part(second)
    losses, heights = [(1, 4), (2, 2), (3, 1), (4, 0.5), (5, 0.25)], [(3, 4), (5, 6)]
    wait_for(lambda: points(logs, "clients/height") == heights)
    assert points(logs, "training/loss") == losses
    assert "another process" in lab.run("tensorboard", second.state, logs).error()

    url, token = url_of(second), first.state / "dashboard.token"
    assert url_of(first).endswith(f"?token={token.read_text().strip()}")
    assert url == url_of(first)
    assert (urlsplit(url).hostname, token.stat().st_mode & 0o777) == ("127.0.0.1", 0o600)
    curve = view(url)["curves"]["training"]
    assert list(zip(curve["round"], curve["series"]["metric:loss"]["mean"], strict=True)) == losses
    second.wait_for_client("a", state="gone", updates=5)
    (lane,) = view(url)["timeline"]["lanes"]
    assert [state for _, _, state, _ in lane["spans"] if state != "gone"] == [
        "training",
        "uploading",
    ] * 5
    found = samples(get(url, "metrics"))
    assert (found["trisafed_rounds_total",], found["trisafed_running",]) == (5, 1)
    assert found["trisafed_metric", "clients", "height"] == 6

    lines = [json.loads(line) for line in (first.log + second.log).splitlines()]
    told = [line for line in lines if line.get("event") == "round"]
    assert [(line["round"], line["metrics"]["loss"]) for line in told] == losses
    assert [line["round"] for line in lines if line.get("event") == "score"] == [3, 5]
    history = lab.run("history", second.state)
    assert history.wait() == 0
    rows = list(csv.DictReader(history.out.splitlines()))
    assert [(int(row["round"]), float(row["training_loss"])) for row in rows] == losses
    assert [row["clients_height"] for row in rows] == ["", "", "4.0", "", "6.0"]

    second.kill()
    assert lab.run("tensorboard", second.state, logs).wait() == 0
    assert points(logs, "training/loss") == losses
    assert dashboard_of(lab, second.state) == url
    beside = dashboard_of(lab, second.state)  # which finds that port taken
    assert beside != url and view(beside)["summary"]["round"] == 5


def test_curves_follow_a_run_that_was_restored_from_a_backup(lab):
    for place, losses in (("late", [3, 2, 1]), ("early", [3])):
        (lab.folder / place).mkdir()
        state = write_run(lab.folder / place / "run", [{"metrics": {"loss": x}} for x in losses])
        assert lab.run("tensorboard", state, "logs").wait() == 0
        assert points(lab.folder / "logs", "training/loss") == list(enumerate(losses, 1))


def test_a_missing_extra_says_how_to_install_it(lab):
    def without_tensorboard():
        for name in [name for name in sys.modules if name.startswith("tensorboard.")]:
            del sys.modules[name]
        sys.modules["tensorboard"] = None
        sys.argv = ["trisafed", "server", "--model", "cnn", "--set", "observe.tensorboard=logs"]
        main()

    assert 'pip install ".[tensorboard]"' in lab.spawn(without_tensorboard).error()


def test_a_client_logs_json_to_its_last_line(lab):
    client = lab.run("client", "--model", "cnn", "--data", "sample", "--log", "json")
    assert client.wait() == 1
    line = json.loads(client.log)
    assert line["level"] == "error" and "give --invite" in line["message"]


def test_it_can_be_turned_off_and_its_mistakes_are_named(lab):
    server = lab.server(three, settings={"observe.dashboard": "none"})
    assert server.address and "dashboard: " not in server.log
    taken = lab.server(three, state="other", settings={"observe.dashboard": server.address})
    assert f"the dashboard cannot listen on {server.address}" in taken.error()
    assert "holds no run" in lab.run("dashboard", "nowhere").error()
    assert "HOST:PORT" in lab.run("dashboard", server.state, "--listen", "80").error()


def test_nothing_of_the_run_is_served_without_the_token(lab):
    url = dashboard_of(lab, write_run(lab.folder / "run", [{}]))
    for path in ("", "api/run", "metrics", "run.db"):
        assert [refusal(url, path, token) for token in ("", "wrong", "é", url[-31:])] == [401] * 4
    assert [refusal(url, path) for path in ("run.db", "../web.py", "index.html")] == [404] * 3
    for query in ("page=-1", "span=100000", "sort=secret", f"last={2**70}", "wait=60"):
        assert refusal(url, f"api/run?{query}") == 400


def test_idle_and_endless_callers_are_cut_off_and_keep_nobody_out(lab):
    url = dashboard_of(lab, write_run(lab.folder / "run", [{}]))
    address = ("127.0.0.1", urlsplit(url).port)
    with ExitStack() as stack:
        oldest, *_, newest = (
            stack.enter_context(socket.create_connection(address, PATIENCE))
            for _ in range(MOST_CONNECTIONS + 8)
        )
        assert view(url)["summary"]["round"] == 1
        oldest.setblocking(False)
        assert oldest.recv(1) == b""
        with suppress(ConnectionError):
            newest.sendall(b"GET /style.css HTTP/1.0\r\nCookie: " + b"x" * 50_000 + b"\r\n\r\n")
            assert newest.recv(1) == b""
