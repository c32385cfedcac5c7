"""Scores from the server and from clients, the best model, and the ways to stop."""

import signal

import pytest
import torch

from tests.harness import wait_for
from tests.models import adding, three
from trisafed.client import Client
from trisafed.common.configuration import load_settings
from trisafed.common.data.sources import open_source
from trisafed.common.models import DemoCnn
from trisafed.common.supervised import score
from trisafed.server.daemon import serve
from trisafed.server.observing.status import read_status


def test_clients_score_the_exact_model_and_the_server_reports_mean_and_spread(lab):
    server = lab.server(three, "--preset", "fedavg", "--rounds", 2, "--min-clients", 3)
    server.client("a", three, adding(1), evaluate=lambda model: (1, {"loss": model.w[0]}))
    server.client("b", three, adding(1), evaluate=lambda model: (4, {"loss": model.w[0] + 5}))
    server.client("does-not-score", three, adding(1))
    assert server.wait() == 0
    result = server.status()["scores"]["clients"]
    assert (result["round"], result["clients"], result["examples"]) == (2, 2, 5)
    assert result["metrics"] == {"loss": 7}
    assert result["spread"]["loss"] == {"deviation": 2, "low": 3, "high": 8, "clients": 2}
    assert "score of round 2 on 2 client(s): loss 7 ± 2 (3 to 8)" in server.log


def test_scoring_leaves_the_loops_training_mode_as_it_was(lab):
    server = lab.server(three, "--rounds", 5, settings={"evaluation.every": 1})

    def work(task, model):
        assert model.training
        adding(1)(task, model)

    server.client("a", three, work, evaluate=lambda model: (1, {"loss": model.training})).result()
    assert server.wait() == 0
    assert server.status()["metrics"] == {"loss": 0}


def distance_from_five(model):
    return 1, {"loss": (model.w[0] - 5).abs()}


@pytest.mark.parametrize(
    ("stop", "reason"),
    [({"stop.plateau": 3}, "has not improved in the 3 scores"), ({"stop.target": 1}, "reached 1")],
)
def test_a_run_stopped_by_its_scores_delivers_the_best_model(lab, stop, reason):
    server = lab.server(three, "--preset", "fedavg", settings=stop | {"evaluation.every": 1})
    final = server.client("a", three, adding(0.125), evaluate=distance_from_five).result()
    assert server.wait() == 0
    status = server.status()
    assert reason in status["ended"]
    assert (
        abs(final["w"][0] - 5)
        == status["best"]["metrics"]["loss"]
        == status["metrics"]["loss"]
        <= 1
    )
    assert torch.equal(server.exported()["w"], final["w"])
    assert server.exported("last")["w"][0] == 1 + status["round"] / 8


def test_the_best_model_is_kept_beside_the_last(lab):
    flags = ("--preset", "fedavg", "--rounds", 100)
    server = lab.server(three, *flags, settings={"evaluation.every": 1})
    server.client("a", three, adding(0.125), evaluate=distance_from_five).result()
    assert server.wait() == 0
    assert server.exported()["w"][0] == 13.5
    assert server.exported("best")["w"][0] == 1 + server.status()["best"]["round"] / 8
    assert server.exported("best")["w"][0] == pytest.approx(5, abs=1)


def test_the_metric_that_decides_and_its_direction_can_be_named(lab):
    settings = {"evaluation.metric": "height", "evaluation.goal": "min", "stop.target": -2}
    server = lab.server(three, "--preset", "fedavg", settings=settings | {"evaluation.every": 1})

    def evaluate(model):
        return 1, {"height": model.w[0], "accuracy": 0}

    assert server.client("a", three, adding(-1), evaluate=evaluate).result()["w"][0] <= -2
    assert "height reached -2" in server.status()["ended"]


def test_a_client_that_never_sends_its_score_does_not_keep_the_server_up(lab):
    server = lab.server(three, "--rounds", 1, settings={"evaluation.wait_seconds": 0.5})
    client = server.client("a", three, adding(1), evaluate=lambda _: signal.pause())
    assert server.wait() == 0
    assert client.is_alive
    assert server.status()["metrics"] == {}


def test_a_time_limit_ends_the_run_with_every_receipt_in_the_model(lab):
    server = lab.server(three, "--preset", "fedavg", settings={"schedule.quorum": 2})
    client = server.client("alone", three, adding(1))
    server.wait_for_client("alone", updates=1)
    server = server.restart("--set", "stop.seconds=1", "--keep-serving")
    assert client.result()["w"].tolist() == [2, 3, 4]
    assert server.status()["ended"] == "1 seconds have passed"


def test_the_exported_model_scores_what_the_server_reported(lab):
    server = lab.server("cnn", "--eval-data", "sample", "--rounds", 2)
    flags = ("--insecure", "--server", server.address, "--name", "a", "--hold-out", 0.5)
    lab.run("client", "--model", "cnn", "--data", "sample", *flags).result()
    assert server.wait() == 0
    model = DemoCnn()
    model.load_state_dict(server.exported(), strict=True)
    _, metrics = score(model, open_source("sample", split="test").load(None))
    assert server.status()["metrics"] == pytest.approx(metrics)
    assert metrics["accuracy"] > 0.4


def test_evaluation_data_that_does_not_fit_the_model_fails_at_the_start(lab):
    server = lab.server("tests.system.test_models:normalised", "--eval-data", "sample")
    assert "cannot take inputs of shape [1, 28, 28]" in server.error()


def test_a_slow_score_holds_up_no_round(lab):
    state, release = lab.folder / "state", lab.folder / "release"
    values = {"server.listen": "127.0.0.1:0", "server.state": state, "server.insecure": True}
    settings = load_settings("fedavg", overrides=values | {"stop.rounds": 20})

    def evaluate(model):
        wait_for(release.exists)
        return 1, {"height": model.w[0]}

    server = lab.spawn(lambda: serve(settings, three(), evaluate, on_ready=print))
    access = {"server": wait_for(lambda: server.out.strip()), "insecure": True, "name": "a"}
    model = three()
    for task in Client(model=model, **access):
        adding(1)(task, model)
    assert read_status(state)["metrics"] == {}
    release.touch()
    server.result()
    assert read_status(state)["metrics"] == {"height": 21}


def test_a_score_of_a_billion_examples_counts_like_the_others(lab):
    server = lab.server(three, "--preset", "fedavg", "--rounds", 1, "--min-clients", 3)
    for name, count, accuracy in (("a", 10, 0.1), ("b", 10, 0.1), ("faulty", 10**9, 1)):
        server.client(
            name, three, adding(1), evaluate=lambda _, n=count, a=accuracy: (n, {"accuracy": a})
        )
    assert server.wait() == 0
    assert server.status()["metrics"] == {"accuracy": pytest.approx(0.4)}


def test_a_score_under_way_does_not_keep_a_stopped_server_alive(lab):
    values = {"server.listen": "127.0.0.1:0", "server.state": lab.folder / "state"}
    settings = load_settings(overrides=values | {"server.insecure": True})

    def endless(model):
        print("scoring")
        while True:
            model(torch.zeros(1))

    server = lab.spawn(lambda: serve(settings, torch.nn.Linear(1, 1), endless, on_ready=print))
    access = {"server": wait_for(lambda: server.out.strip()), "insecure": True, "name": "a"}
    for task in Client(model=torch.nn.Linear(1, 1), **access):
        task.submit(examples=1)
        break
    wait_for(lambda: "scoring" in server.out)
    server.signal(signal.SIGTERM)
    assert server.wait() == 0
