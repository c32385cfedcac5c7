"""When the default's rounds close, and how long their tasks are, against values from paper."""

import pytest

from trisafed.common.configuration import load_settings
from trisafed.server.rules.claims import Report
from trisafed.server.rules.facts import RoundClosed, Update, Work
from trisafed.server.rules.federation import Federation
from trisafed.server.rules.state import Member, State
from trisafed.server.rules.task_length import task_length, training_seconds


def timed(step, overhead):
    return Member(
        took=1, work=Work(steps=10, seconds=10 * step), overheads=(9 * overhead, overhead)
    )


@pytest.mark.parametrize("unit", [1e-3, 1, 3600])
@pytest.mark.parametrize(("version", "ratio"), [(0, 3), (20, 5), (500, 7)])
def test_a_task_lasts_several_times_its_waste_at_any_scale(unit, version, ratio):
    fleet = [timed(unit * step, unit * far) for step, far in ((2, 1), (2, 2), (1000, 3))]
    length = task_length(fleet, State(version=version, turnaround=unit))
    # The median transfer, the server's step, and half the mean of the steps 2, 2 and 8.
    assert length == pytest.approx(unit * (2 + 1 + 2) * ratio)
    assert training_seconds(length, fleet[2], fleet) == pytest.approx(length - 3 * unit)
    assert training_seconds(length, None, fleet) == pytest.approx(length - 2 * unit)


def test_a_slow_start_does_not_make_for_a_long_second_task():
    cold = Member(took=60, work=Work(steps=1, seconds=50), overheads=(10,))
    assert task_length([cold], State(version=1)) == 10 + 1


def play(sites, until, **settings):
    """Sites have examples and a function from the round to seconds. Returns the closed rounds."""
    rules, now = Federation(load_settings(overrides=settings), state := State(), ()), 0
    for name, (examples, _) in sites.items():
        rules.arrive(name, "s", Report(examples), 0)
    closed = []
    while now < until and not state.ended:
        for fact in (facts := rules.decide(now)):
            rules.apply(fact)
            closed += [fact] * isinstance(fact, RoundClosed)
        if not facts and not state.tasks:
            now = rules.next_deadline(now)
        elif not facts:
            end, name = min((t.at + sites[n][1](t.version + 1), n) for n, t in state.tasks.items())
            if (now := min(end, rules.next_deadline(now))) == end:
                task = state.tasks[name]
                rules.apply(Update(task.id, name, task.version, sites[name][0], now))
    return closed


def names(closed):
    return "".join(share.client for share in closed.shares)


def test_a_slow_site_holds_nobody_up_at_first_and_is_in_every_round_at_last():
    sites = {name: (100, lambda _: 8) for name in "abc"} | {"s": (100, lambda _: 35)}
    closed = play(sites, 1000, **{"stop.rounds": 12})
    # A quarter of the time is added for those who may be nearly done, until they are overdue.
    assert [round.at for round in closed[:4]] == [10, 20, 28, 36]
    assert list(map(names, closed)) == ["abc"] * 3 + ["abcs"] + ["abc"] * 2 + ["abcs"] * 6
    late = closed[3].shares[3]
    assert (late.staleness, late.weight) == (3, pytest.approx(0.5 / 3.5))
    assert closed[3].damping == pytest.approx(3.5 / 4)


def test_a_late_update_alone_closes_no_round():
    closed = play({"a": (100, lambda _: 10), "b": (100, lambda _: 14)}, 100)
    assert list(map(names, closed[:4])) == ["a", "ab", "a", "ab"]


def test_a_round_of_hundreds_closes_on_time_too():
    sites = {f"{n:03}": (10, lambda _, n=n: 8 if n < 200 else 20) for n in range(300)}
    (closed,) = play(sites, 12, **{"schedule.concurrency": None})
    assert (closed.at, len(closed.shares)) == (10, 200)


def test_no_round_starts_that_the_time_limit_would_cut_short():
    sites = {"a": (100, lambda _: 1), "s": (100, lambda _: 10)}
    last = play(sites, 1000, **{"stop.seconds": 95})[-1]
    assert (names(last), last.cause) == ("as", "nobody left")


def test_the_site_with_most_of_the_data_is_always_waited_for():
    sites = {name: (20, lambda _: 1) for name in "abc"} | {"l": (20_000, lambda _: 100)}
    assert list(map(names, play(sites, 350))) == ["abcl"] * 3


@pytest.mark.parametrize("examples", [100, 20_000])
def test_a_site_that_hangs_is_given_up_on_once(examples):
    sites = {name: (100, lambda _: 10) for name in "ab"}
    sites["h"] = (examples, lambda round: 10 if round < 8 else 1e9)
    closed = play(sites, 1000, **{"stop.rounds": 10})
    # It gets three times its usual time, and a second.
    assert [round.at for round in closed[-4:]] == [70, 101, 111, 121]
