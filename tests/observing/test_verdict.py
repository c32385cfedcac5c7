"""What the verdict makes of known scores."""

import math
import random
import re
from contextlib import closing
from itertools import groupby

import pytest

from tests.watching import rollback, share, write_run
from trisafed.server.observing.dashboard import Dashboard, Query
from trisafed.server.observing.history import History
from trisafed.server.observing.record import Record
from trisafed.server.observing.status import read_status
from trisafed.server.observing.trend import Trend
from trisafed.server.observing.verdict import judge
from trisafed.server.storage.database import Database
from trisafed.server.storage.stored_settings import _FREE_TO_CHANGE

ABC = [{"name": name} for name in "abc"]


def scores(values, metric="accuracy", **fields):
    return [{"score": {metric: value}} | fields for value in values]


def live(state, waited=0, **meta):
    """The verdict while a server runs, so many seconds into the open round."""
    with closing(Database(state)) as database:
        with database.transaction(durable=False):
            database.set("live", {"began": 0, "clock": database.last_round()["at"] + waited})
            for key, value in meta.items():
                database.set(key, value)
        record = Record(database, running=True, touched=0)
        history = History(record)
        while not history.is_complete:
            history.catch_up(record)
        return judge(record, history)


@pytest.fixture
def verdict(tmp_path):
    """Of a live run. Its advice has to be such that the run can take it."""

    def verdict(rounds, clients=ABC, waited=0, meta=None, **sections):
        state = tmp_path / str(len(list(tmp_path.iterdir())))
        found = live(write_run(state, rounds, clients, **sections), waited, **meta or {})
        for sentence in re.split(r"\. ", " ".join([found.detail, *found.reasons])):
            for setting in re.findall(r"\b[a-z]+\.[a-z_]+\b", sentence):
                assert setting.startswith(_FREE_TO_CHANGE) or "new run" in sentence, sentence
        return found

    return verdict


@pytest.mark.parametrize(
    ("metric", "curve", "title"),
    [
        ("accuracy", lambda n: n / 200, "Improving"),
        ("accuracy", lambda n: min(n, 20) / 40, "Not improving"),
        ("accuracy", lambda n: n / 200 if n < 99 else 0.1, "Getting worse"),
        ("rmse", lambda n: 1 - n / 200, "Improving"),
        ("rmse", lambda n: n / 200, "Getting worse"),
        ("hd95", lambda n: n / 200, "Getting worse"),
        ("referral_auc", lambda n: n / 200, "Improving"),
        ("height", lambda n: n / 200, "Not judged"),
        ("loss", lambda n: 1 - n / 200 if n < 99 else math.nan, "Getting worse"),
    ],
)
def test_a_trend_is_told_from_noise(verdict, metric, curve, title):
    noise = random.Random(1)
    found = verdict(scores((curve(n) + noise.gauss(0, 0.01) for n in range(100)), metric))
    assert found.title == title


@pytest.mark.parametrize(("noise", "memory"), [(0.003, 0.8), (0.02, 0), (0.02, 0.6), (0.05, 0)])
def test_a_healthy_run_improves_and_then_settles_without_flipping(noise, memory):
    stories = []
    for seed in range(10):
        chance, trend, error, directions = random.Random(seed), Trend(1), 0, []
        for n in range(200):
            error = memory * error + chance.gauss(0, noise * (1 - memory**2) ** 0.5)
            trend.add(n, 0.86 - 0.76 * math.exp(-n / 8) + error)
            directions += [trend.reading.direction] if trend.reading else []
        stories.append([direction for direction, _ in groupby(directions)])
    assert stories.count([1, 0]) >= 9
    assert all(len(story) <= 4 and -1 not in story for story in stories)


def test_a_quick_start_with_few_scores_is_a_gain(verdict):
    found = verdict(scores([0.35, 0.76, 0.82, 0.81, 0.85, 0.845, 0.855]))
    assert (found.title, found.detail[:12]) == ("Improving", "The accuracy")


def test_overfitting_is_suspected_of_a_falling_score_and_never_at_a_new_best(verdict):
    def story(values):
        rounds = [row | {"metrics": {"loss": 1 / n}} for n, row in enumerate(scores(values), 1)]
        found = verdict(rounds)
        return found.title, any("overfitting" in reason for reason in found.reasons)

    falling = [0.8 - n / 200 for n in range(20)]
    assert story(falling) == ("Getting worse", True)
    assert story([*falling, 0.81]) == ("Improving", False)
    assert story([0.8] * 20 + [0.801]) == ("Not improving", False)


def test_a_run_is_judged_from_its_roll_back_on(verdict, tmp_path):
    before = scores([0.66, *[0.85] * 29])
    before[2] = {}
    assert verdict([*before, rollback(1), *scores([0.67, 0.68, 0.69, 0.7])]).title == "Improving"
    for target, metrics in ((1, {"accuracy": 0.66}), (3, {})):
        state = write_run(tmp_path / f"back-to-{target}", [*before, rollback(target), {}], ABC)
        assert read_status(state)["metrics"] == metrics
        tile = Dashboard(state).view(Query())["summary"]["metric"]
        assert tile["value"] == metrics.get("accuracy")
        assert live(state).title == "Too early to tell"


def test_no_metric_and_no_direction_is_guessed(verdict):
    rising = [{"score": {"epoch": n, "height": n}} for n in range(1, 11)]
    assert "the one that decides, of 'epoch', 'height'" in verdict(rising).detail
    assert (
        "is 'hieght', but the scores have"
        in verdict(rising, evaluation={"metric": "hieght"}).detail
    )
    assert "evaluation.goal" in verdict(rising, evaluation={"metric": "height"}).detail
    assert verdict(rising, evaluation={"metric": "height", "goal": "min"}).title == "Getting worse"
    mixed = [{"score": {"epoch": n, "eval_accuracy": 1 - n / 20}} for n in range(10)]
    assert verdict(mixed).title == "Getting worse"


def test_a_newcomer_makes_no_model_worse_and_a_score_without_a_site_says_so(verdict):
    few = {"source": "clients", "examples": 100}
    more = few | {"examples": 200, "unusable": {"accuracy": ["b"]}}
    found = verdict(scores([0.6, 0.7, 0.8, 0.9], scored=few) + scores([0.4], scored=more))
    assert (found.title, found.reasons) == (
        "Improving",
        ["The score of round 5 leaves out the accuracy of b, which was NaN or infinite."],
    )


def test_the_client_behind_a_flat_curve_is_named(verdict):
    shares = [share("a", 0.1, staleness=30), share("b", 0.9, shrink={"deep": 0.01})]
    clients = [{"name": "a"}, {"name": "b", "limited": "clipped"}, {"name": "c"}]
    assert verdict(scores([2] * 10, "loss", shares=shares), clients).reasons == [
        "The guard limited the last update of b: clipped.",
        "In the last 10 rounds, updates from b were shrunk or not counted.",
        "b alone had 90% of the weight in the last 10 rounds.",
        "Updates are 15 rounds stale on average. They would be fresher in a new run with a lower"
        " schedule.concurrency.",
    ]


@pytest.mark.parametrize(
    ("client", "waited", "title", "reasons"),
    [
        ({"failures": 2}, 0, "Stalled", ["a is skipping every task."]),
        ({"examples": 0}, 0, "Stalled", ["a is without data."]),
        ({"state": "training"}, 9, "Not measured", []),
        ({"state": "training"}, 11, "Waiting", []),
        ({}, 11, "Stalled", []),
    ],
)
def test_a_round_that_does_not_close(verdict, client, waited, title, reasons):
    found = verdict([{}], [{"name": "a"} | client], waited)
    assert (found.title, found.reasons) == (title, reasons)


def test_a_finished_run_names_its_model_and_its_caveats_and_advises_no_more_training(verdict):
    ended = {"reason": "round 9 was the last", "deliver_best": False, "caveats": ["b is missing."]}
    best = {"round": 1, "source": "server", "metrics": {"accuracy": 0.9}}
    found = verdict(scores(0.9 - n / 10 for n in range(9)), meta={"ended": ended, "best": best})
    assert (found.tone, found.title, found.detail, found.reasons) == (
        "warning",
        "Finished",
        "The delivered model is that of round 9, with accuracy 10.0%. The run is over: round 9 was"
        " the last.",
        ["b is missing.", "`trisafed export --best` gives the best-scored one, of round 1."],
    )
