"""No guess, and no loop that does nothing, passes a wrong model off as the result."""

import copy
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.harness import wait_for
from tests.models import adding, layered, shift, three
from trisafed.client import Client, TrisaFedError
from trisafed.common.configuration import load_settings
from trisafed.server.daemon import serve
from trisafed.server.observing.status import read_status

EACH_ROUND = {"evaluation.every": 1}


def off_by(model):
    return abs(model.w[0].item() - 5)


@pytest.mark.parametrize(
    "metrics",
    [
        lambda off: {"epoch": 1, "eval_loss": off, "eval_accuracy": 1 / (1 + off)},
        lambda off: {"hd95": off},
        lambda off: {"referral_auc": 1 / (1 + off)},
    ],
)
def test_a_plateau_delivers_the_best_model_under_any_known_name(lab, metrics):
    server = lab.server(three, "--preset", "fedavg", settings=EACH_ROUND | {"stop.plateau": 3})
    client = server.client("a", three, adding(0.25), evaluate=lambda m: (10**6, metrics(off_by(m))))
    assert client.result()["w"][0] == pytest.approx(5, abs=1)


def test_a_run_that_a_score_must_stop_asks_for_an_unknown_direction_and_resumes(lab):
    server = lab.server(three, "--preset", "fedavg", settings=EACH_ROUND | {"stop.plateau": 3})
    client = server.client("a", three, adding(0.125), evaluate=lambda m: (1, {"gap": off_by(m)}))
    assert "set evaluation.goal to max or min, to say whether more 'gap'" in server.error()
    server.restart("--set", "evaluation.goal=min")
    assert client.result()["w"][0] == pytest.approx(5, abs=1)


def test_a_misspelt_metric_is_named_at_the_first_score(lab):
    server = lab.server(three, settings=EACH_ROUND | {"evaluation.metric": "acuracy"})
    server.client("a", three, adding(1), evaluate=lambda _: (1, {"accuracy": 1}))
    question = "evaluation.metric is 'acuracy', but the scores have 'accuracy'"
    server.wait_for_log(question)
    assert question in lab.run("export", server.state, "best.safetensors", "--best").error()
    assert server.log.count(question) == 1


def test_a_site_whose_metric_is_nan_is_named_and_not_counted(lab):
    server = lab.server(three, "--preset", "fedavg", "--rounds", 1, "--min-clients", 3)
    scores = {
        "a": {"auc": 0.5, "loss": 1},
        "b": {"auc": math.nan, "loss": 3},
        "c": {"auc": math.inf},
    }
    for name, metrics in scores.items():
        server.client(name, three, adding(1), evaluate=lambda _, own=metrics: (1, own))
    assert server.wait() == 0
    assert (
        "on 2 client(s): auc 0.5 ± 0 (0.5 to 0.5) on 1 of them, loss 2 ± 1 (1 to 3),"
        " auc is not finite at b, c"
    ) in server.log
    assert server.status()["scores"]["clients"]["unusable"] == {"auc": ["b", "c"]}


def test_a_model_that_fails_at_one_site_is_not_the_best_for_it(lab):
    server = lab.server(three, "--preset", "fedavg", "--rounds", 20, "--min-clients", 2)
    server.client("easy", three, adding(1), evaluate=lambda _: (1, {"loss": 1}))
    server.client(
        "hard", three, adding(1), evaluate=lambda m: (1, {"loss": math.nan if m.w[0] > 20 else 9})
    )
    assert server.wait() == 0
    assert (server.status()["metrics"], server.status()["best"]["metrics"]) == (
        {"loss": 1},
        {"loss": 5},
    )


def local_settings(lab, **values):
    place = {"server.listen": "127.0.0.1:0", "server.state": lab.folder / "state"}
    return load_settings(overrides=place | {"server.insecure": True} | values)


def test_the_server_scores_in_eval_mode(lab):
    settings = local_settings(lab, **{"stop.rounds": 1})
    server = lab.spawn(lambda: serve(settings, three(), lambda m: (1, {"loss": m.training}), print))
    model = three()
    for task in Client(wait_for(lambda: server.out.strip()), model, insecure=True, name="a"):
        adding(1)(task, model)
    server.result()
    assert read_status(lab.folder / "state")["metrics"] == {"loss": 0}


def normed():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def test_a_loop_that_trains_a_copy_is_warned_at_once_and_raises_at_the_third_task(lab, caplog):
    server, model, receipts = lab.server(normed, "--rounds", 20), normed(), []
    with pytest.raises(TrisaFedError, match="none of this client's first tasks changed a weight"):
        for task in Client(model=model, **server.access("a")):
            model(torch.randn(4, 2))  # running statistics move without any training
            shift(copy.deepcopy(model), 1)
            receipts.append(task.submit(examples=4))
            assert "this task changed no weight" in caplog.text
    assert receipts == [True, True]


def test_a_trainer_that_runs_only_once_is_named_at_the_site_and_in_the_last_words(lab):
    server = lab.server(three, "--rounds", 5)
    client = server.client("a", three, lambda task, model: adding(task.round == 1)(task, model))
    client.result()
    assert client.log.count("this task changed no weight") == 1
    server.wait_for_log("The last update of a changed no weight")


def test_tasks_too_short_for_an_optimizer_step_raise_nothing(lab, caplog):
    server, model, steps = lab.server(three), three(), 0
    for task in Client(model=model, **server.access("a")):
        next(task.batches(range(100)))
        if (steps := steps + 1) == 8:
            break
        assert task.submit(examples=100)
    assert "changed no weight" not in caplog.text


def test_a_metric_that_is_an_array_is_named(lab):
    task = next(iter(Client(model=three(), **lab.server(three).access("a"))))
    for value in (np.ones(3), torch.ones(3)):
        with pytest.raises(TrisaFedError, match=r"'dice' is an array of shape \[3\]"):
            task.submit(examples=1, metrics={"loss": np.ones(1), "dice": value})


def test_a_parameter_that_is_added_after_joining_is_named(lab):
    model = three()
    task = next(tasks := iter(Client(model=model, **lab.server(three).access("a"))))
    model.adapter = nn.Linear(1, 1)
    with pytest.raises(TrisaFedError, match=r"'adapter\.weight' was added after"):
        task.submit(examples=1)
    tasks.close()


def test_an_earlier_model_is_delivered_with_the_local_layers_that_it_was_scored_with(lab):
    settings = EACH_ROUND | {"layers.local": "late", "stop.plateau": 3}
    server = lab.server(layered, "--preset", "fedavg", settings=settings)

    def evaluate(model):
        return 1, {"loss": (model.early[0] - 5).abs(), "local": model.late[0]}

    final = server.client("a", layered, adding(1), evaluate=evaluate).result()
    assert server.wait() == 0
    status = server.status()
    assert final["late"][0] == status["best"]["metrics"]["local"] < status["round"]
    assert len(list(lab.folder.rglob("scored-*"))) == 2


def test_damaged_local_layers_are_refused_and_kept(lab):
    server = lab.server(layered, "--rounds", 1, "--keep-serving", settings={"layers.local": "late"})
    server.client("a", layered, adding(1)).result()
    (path,) = lab.folder.rglob("local-layers.safetensors")
    path.write_bytes(damaged := path.read_bytes()[:-1] + b"\x7e")
    with pytest.raises(TrisaFedError, match=r"local-layers\.safetensors is damaged"):
        list(Client(model=layered(), **server.access("a")))
    assert path.read_bytes() == damaged


def test_untrained_local_layers_pass_for_no_model(lab):
    server = lab.server(layered, "--rounds", 1, settings={"layers.local": "late"})
    server.client("a", layered, adding(1)).result()
    (command := lab.run("export", server.state, "out.safetensors")).result()
    assert list(load_file(lab.folder / "out.safetensors")) == ["early"]
    for words in (command.log, lab.run("predict", "out.safetensors", "rows.csv").error()):
        assert "it lacks late" in words
        assert "trisafed client --save" in words
    scored = lab.server(
        "cnn", "--eval-data", "sample", settings={"layers.local": "head"}, state="b"
    )
    assert "cannot score a model with layers.local" in scored.error()
