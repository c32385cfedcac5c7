"""What the dashboard, the tables, the metrics and the curves make of a known record."""

import csv
import io
import math
import shutil
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import ROOT, bound_by_modes
from tests.watching import dashboard_of, get, rollback, share, view, write_run
from trisafed.cli.status import render_status
from trisafed.server.observing.dashboard import Dashboard, Query
from trisafed.server.observing.prometheus import Metrics
from trisafed.server.observing.record import Record
from trisafed.server.observing.status import read_status
from trisafed.server.observing.tables import write_csv
from trisafed.server.observing.timeline import timeline
from trisafed.server.reporting.narration import describe_round
from trisafed.server.rules.facts import RoundClosed
from trisafed.server.storage.database import Database

ABC = [{"name": name} for name in "abc"]


def table(state, updates=False):
    write_csv(state, out := io.StringIO(), updates)
    return list(csv.DictReader(io.StringIO(out.getvalue())))


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


def test_scope_bytes_and_shares(tmp_path):
    rounds = [
        {"shares": [share("a", 0.75), share("b", 0.25, deep=False)]},
        {"shares": [share("b", deep=False, groups=[1], staleness=3)], "damping": 0.5},
        {"shares": [share("a", deep=False)], "coverage": 0.5},
    ]
    seen = Dashboard(write_run(tmp_path, rounds, ABC)).view(Query())
    assert [(row["scope"], row["carried"], row["layers"]) for row in seen["rounds"]] == [
        ("shallow layers", 0.1, []),
        ("shallow and some deep layers", 0.25, ["b"]),
        ("all layers from 1 of 2", 0.55, []),
    ]
    series = seen["curves"]["training"]["series"]
    assert series["bytes"]["mean"] == [400, 800, 1200]
    assert series["fedavg_bytes"]["mean"] == [16_000, 24_000, 32_000]
    figures = [(row["weight"], row["staleness"], row["share"]) for row in seen["clients"]["rows"]]
    assert figures == [(1, 0, 0.625), (1, 3, 0.375), (None, None, 0)]


@pytest.mark.parametrize(
    ("ending", "shares"),
    [([], [0.5, 0, 0.5]), ([rollback(2)], [0.5, 0.5, 0]), ([rollback(3)], [1, 0, 0])],
)
def test_rounds_that_were_undone_are_no_part_of_the_model(tmp_path, ending, shares):
    a, b, c = ({"shares": [share(name)]} for name in "abc")
    seen = Dashboard(write_run(tmp_path, [a, b, rollback(1), c, *ending], ABC)).view(Query())
    assert [row["share"] for row in seen["clients"]["rows"]] == shares
    assert seen["rollbacks"][0] == {"round": 3, "seconds": 3, "to": 1}
    assert table(tmp_path)[2]["cause"] == "rollback to round 1"


def test_what_rounding_leaves_of_undone_rounds_is_no_share(tmp_path):
    undone = [{"shares": [share("b", weight)]} for weight in (0.1, 0.2, 0.3)]
    rounds = [{"shares": [share("a")]}, *undone, rollback(1)]
    seen = Dashboard(write_run(tmp_path, rounds, ABC)).view(Query())
    assert [row["share"] for row in seen["clients"]["rows"]] == [1, 0, 0]


def test_a_round_says_in_plain_words_what_closed_it(tmp_path):
    def asked(names):
        tasks = [{"id": 0, "client": name, "at": 0} for name in names]
        return {"cause": "nobody left", "activated": tasks}

    state = write_run(tmp_path, [asked("a"), asked("abc"), {"cause": "timer"}])
    assert [row["closed_by"] for row in Dashboard(state).view(Query())["rounds"]] == [
        "deadline",
        "all but 2 answered",
        "all answered",
    ]


def test_clients_are_sorted_both_ways_and_keep_their_places(tmp_path):
    clients = [{"name": n, "task_seconds": s} for n, s in zip("abcd", (2, None, 9, 1), strict=True)]
    dashboard = Dashboard(write_run(tmp_path, [{}], clients))

    def order(**query):
        table = dashboard.view(Query(sort="task_seconds", **query))["clients"]
        return "".join(row["name"] for row in table["rows"]), table["is_in_order"]

    assert (order(), order(descending=True)) == (("dacb", True), ("cadb", True))
    assert order(keep="b,a,gone") == ("badc", False)


def test_the_timeline_shows_no_round_whose_activity_is_yet_to_be_written(tmp_path):
    with closing(Database(write_run(tmp_path, [{}] * 5))) as database:
        with database.transaction(durable=False):
            database.set("live", {"began": 0, "clock": 3.5})
        found = timeline(Record(database, running=True, touched=0), ["a"], None, 30)
    assert (found["end"], len(found["closes"])) == (3, 3)


def test_privacy_spent_stands_beside_its_budget(tmp_path):
    state = write_run(tmp_path, [{"epsilon": 0.5}, {"epsilon": 1.25}], privacy={"epsilon": 8})
    assert "ε 1.25 of 8 spent" in render_status(read_status(state))
    summary, found = (
        Dashboard(state).view(Query())["summary"],
        samples(Metrics(state).render().decode()),
    )
    assert (summary["epsilon"], summary["budget"]) == (1.25, 8)
    assert (found["trisafed_epsilon",], found["trisafed_epsilon_budget",]) == (1.25, 8)
    assert [(row["epsilon"], row["epsilon_budget"]) for row in table(state)][-1] == ("1.25", "8")
    closed = RoundClosed(3, 0, 0, "rollback to round 1", (), 1, {}, (), epsilon=1.25)
    assert describe_round(closed, 8).startswith("round 3: rollback to round 1 | ε 1.25 of 8 spent")


def test_no_cell_is_a_formula(tmp_path):
    fields = {"cause": "=1+1", "shares": [share("@a")], "metrics": {"x;=cmd": -1}}
    state = write_run(tmp_path, [{}, fields | {"score": {"+f1": 0.5}}])
    first, second = table(state)
    assert (first["server_+f1"], second["server_+f1"]) == ("", "0.5")
    assert (second["cause"], second["training_x;'=cmd"]) == ("'=1+1", "-1")
    assert [row["client"] for row in table(state, updates=True)] == ["a", "'@a"]


def test_metrics_that_clients_keep_inventing_make_a_bounded_number_of_series(tmp_path):
    state = write_run(tmp_path, [{"metrics": {f"m{n}": 1 for n in range(200)}}])
    found = samples(Metrics(state).render().decode())
    assert sum(name == "trisafed_metric" for name, *_ in found) == 32
    assert len(Dashboard(state).view(Query())["curves"]["training"]["series"]) == 64


def test_a_diverged_score_is_valid_json(lab):
    url = dashboard_of(lab, write_run(lab.folder / "run", [{"score": {"loss": math.nan}}] * 5))
    assert view(url)["curves"]["server"]["series"]["metric:loss"]["mean"] == [None] * 5


def test_format_1_opens_whole_and_is_not_written_to(lab):
    state = shutil.copytree(ROOT / "tests/fixtures/format-1", lab.folder / "state")

    def contents():
        return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in state.rglob("*")}

    before, url = (state.stat().st_mtime_ns, contents()), dashboard_of(lab, state)
    seen = view(url)
    assert seen["curves"]["clients"]["series"]["metric:loss"]["mean"] == pytest.approx(
        [0.50033, 0.07697, 0.32176], abs=1e-5
    )
    assert [(row["name"], row["share"]) for row in seen["clients"]["rows"]] == [
        ("a", 0.5),
        ("b", 0.5),
    ]
    assert seen["timeline"]["lanes"][1]["spans"] == [
        [0.0381, 0.14, "training", 0.1019],
        [0.1505, 0.2159, "training", 0.0654],
        [0.356, 0.4589, "training", 0.1029],
    ]
    assert samples(get(url, "metrics"))["trisafed_bytes_total", "down"] == 3878
    assert [row["bytes_up"] for row in table(state)] == ["342", "688", "1038"]
    assert len(table(state, updates=True)) == 6
    assert lab.run("tensorboard", state, "logs").wait() == 0
    assert read_status(state)["round"] == 3
    assert (state.stat().st_mtime_ns, contents()) == before


@pytest.mark.parametrize("mode", [0o700, 0o500])
def test_a_copy_with_a_log_but_no_index_is_read_with_its_log(lab, mode):
    state, copy = write_run(lab.folder / "run", [{}]), lab.folder / "copy"
    with closing(Database(state)) as database:
        database.set("ended", {"reason": "only in the log", "deliver_best": False})
        shutil.copytree(state, copy, ignore=shutil.ignore_patterns("*-shm"))
    copy.chmod(mode)
    reader = lab.spawn(lambda: bound_by_modes() or read_status(copy))
    assert reader.result()["ended"] == "only in the log"


def test_a_reader_leaves_the_log_of_a_server_that_is_just_starting(tmp_path):
    state = write_run(tmp_path / "run", [{}])
    (state / "run.db-wal").touch()  # SQLite makes this, and then its index
    with closing(Database(state, read_only=True)):
        server = Database(state, create=True)
    with closing(server):
        assert (state / "run.db-wal").exists()
