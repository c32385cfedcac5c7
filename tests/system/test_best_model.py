"""A run that overfits ends with its best-scored model."""

import csv
import io

import numpy as np
import pytest

from tests.models import adding, three
from trisafed.server.export import export


@pytest.mark.parametrize(
    ("flags", "scores", "delivered"),
    [
        ((), {"loss": [3, 1, 2, 3, 4, 5]}, 2),
        ((), {"loss": [3, 1, 1.01, 1.02, 1.03, 1.04]}, 6),
        (("--preset", "fedavg"), {"loss": [3, 1, 2, 3, 4, 5]}, 6),
        # A standard error is half a point, so the loss decides.
        (
            (),
            {"accuracy": [0.972, 0.971, 0.97, 0.97, 0.962, 0.962], "loss": [3, 1, 2, 3, 4, 5]},
            2,
        ),
        ((), {"accuracy": [0.5, 0.6, 0.7, 0.8, 0.9, 0.95], "loss": [3, 1, 2, 3, 4, 5]}, 6),
        ((), {"distance": [9, 5, 4, 3, 2, 1]}, 6),  # nobody has said that more is better
    ],
)
def test_the_best_model_is_delivered_if_the_latest_are_clearly_worse(lab, flags, scores, delivered):
    settings = {"evaluation.every": 1, "averaging.decay": 0, "optimizer.momentum": 0}
    server = lab.server(three, *flags, "--rounds", 6, settings=settings)

    def evaluate(model):
        return 1000, {name: values[int(model.w[0]) - 2] for name, values in scores.items()}

    final = server.client("a", three, adding(1), evaluate=evaluate).result()
    assert server.wait() == 0
    assert final["w"][0] == server.exported()["w"][0] == 1 + delivered
    assert ("best-scored model is delivered" in server.status()["ended"]) == (delivered < 6)


def test_one_sites_scores_do_not_pick_the_model_for_all(lab):
    server = lab.server(three, "--rounds", 12, "--min-clients", 2, settings={"evaluation.every": 1})
    server.client("silent", three, adding(1))
    server.client("scores", three, adding(1), evaluate=lambda m: (100, {"loss": m.w[0].item()}))
    assert server.wait() == 0
    assert server.status()["best"]["round"] < 10
    assert server.status()["ended"] == "round 12 was the last"


def test_a_score_that_falls_because_its_data_has_grown_keeps_the_last_model(lab):
    settings = {"evaluation.every": 1, "averaging.decay": 0, "optimizer.momentum": 0}
    server = lab.server(three, "--rounds", 6, settings=settings)

    def evaluate(model):
        return (100, {"loss": 1}) if model.w[0] < 4 else (110, {"loss": 2})

    assert server.client("a", three, adding(1), evaluate=evaluate).result()["w"][0] == 7


def write_table(path, rows, rng):
    """About 4% are positive. Returns which."""
    columns = rng.normal(size=(rows, 8))
    risk = columns[:, :4] @ [0.8, -0.6, 0.5, 0.4] - 3.8
    is_positive = rng.random(rows) < 1 / (1 + np.exp(-risk))
    with path.open("w", newline="") as file:
        body = (
            [*row.round(3), "yes" if y else "no"]
            for row, y in zip(columns, is_positive, strict=True)
        )
        csv.writer(file).writerows([[*"abcdefgh", "ill"], *body])
    return is_positive, risk


def auc(risks, is_positive):
    return (np.sign(risks[is_positive, None] - risks[~is_positive]).mean() + 1) / 2


def test_a_long_run_on_a_rare_class_ranks_nearly_as_well_as_the_true_risk(lab):
    rng = np.random.default_rng(0)
    server = lab.server("table", "--rounds", 60, "--min-clients", 3)
    for name, rows in (("a", 3000), ("b", 1000), ("c", 300)):
        write_table(path := lab.folder / f"{name}.csv", rows, rng)
        access = ("--insecure", "--server", server.address, "--name", name)
        lab.run("client", *access, "--model", "table", "--data", path, "--label", "ill")
    is_positive, true_risks = write_table(lab.folder / "new.csv", 10_000, rng)
    assert server.wait() == 0
    found = {}
    for which in ("final", "last"):
        export(server.state, model := lab.folder / f"{which}.safetensors", which)
        (command := lab.run("predict", model, lab.folder / "new.csv")).result()
        rows = csv.DictReader(io.StringIO(command.out))
        risks = [abs((row["ill"] == "no") - float(row["probability"])) for row in rows]
        found[which] = auc(np.array(risks), is_positive)
    assert found["final"] > max(auc(true_risks, is_positive) - 0.06, found["last"])
