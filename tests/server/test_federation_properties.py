"""The rules under random sequences of events."""

import copy
import json
import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from pydantic import TypeAdapter

from trisafed.common.configuration import load_settings
from trisafed.common.errors import Refused
from trisafed.server.rules.claims import Report
from trisafed.server.rules.facts import (
    Ended,
    Fact,
    Paused,
    Restarted,
    RoundClosed,
    Task,
    TaskDropped,
    Update,
)
from trisafed.server.rules.privacy import federation_for
from trisafed.server.rules.state import State

FACT, STATE = TypeAdapter(Fact), TypeAdapter(State)
NAMES = st.sampled_from("abcdef")
REPORTS = st.builds(
    Report, st.sampled_from([10, 1000, None, 0]), st.sampled_from([None, 0, 0.3, 5])
)
PICK = st.integers(0, 5)
PRIVATE = {"privacy.epsilon": 4, "privacy.clients": 5, "schedule.round_seconds": 45}
FAULTS = [
    {"task": 0},
    {"client": "stranger"},
    {"version": 10**6},
    {"version": -1},
    {"examples": 0},
    {"entropy": math.nan},
]


class Run(RuleBasedStateMachine):
    """Drives the rules as the server does, and keeps books of its own on them."""

    def __init__(self, config):
        super().__init__()
        self.config, self.schedule = config, config.schedule
        self.rules = federation_for(config, State(), ())
        self.now, self.sessions = 0.0, Counter()
        self.snapshot, self.journal = json.dumps(STATE.dump_python(State())), []
        self.last_ids, self.ids, self.trained_on = Counter(), set(), set()
        self.paused_at, self.paused_for, self.first_grant, self.spent = None, 0, None, 0
        self.receipts, self.counted = {}, {}  # the round of each task

    @property
    def state(self):
        return self.rules.state

    def open_tasks(self):
        return [task for task in self.state.tasks.values() if task.client in self.rules.present]

    def pick_task(self, pick):
        return self.open_tasks()[pick % len(self.open_tasks())]

    def commit(self, fact):
        if isinstance(fact, Task):
            self.check_grant(fact)
        elif isinstance(fact, RoundClosed) and fact.restores is not None:
            assert (fact.round, fact.shares, fact.noise) == (self.state.version + 1, (), 0)
            self.receipts = dict(self.counted)  # those of the open round are void
        elif isinstance(fact, RoundClosed):
            self.check_close(fact)
        elif isinstance(fact, Ended):
            assert self.counted == self.receipts
        self.journal.append(FACT.dump_json(fact))
        self.rules.apply(fact)

    def check_grant(self, task):
        assert self.paused_at is None
        assert task.id > self.last_ids[task.client] and task.id not in self.ids
        self.last_ids[task.client] = task.id
        self.ids.add(task.id)
        if self.first_grant is None:
            self.first_grant, self.paused_for = self.now, 0
        assert task.client not in self.state.tasks
        assert (task.client, task.version) not in self.trained_on
        assert task.version == self.state.version
        assert self.rules.present[task.client].report.examples != 0
        holding = [t for t in self.open_tasks() if self.now < t.at + self.schedule.slot_seconds]
        assert len(holding) < (self.schedule.concurrency or math.inf)

    def check_close(self, closed):
        assert closed.round == self.state.version + 1
        assert self.paused_at is None
        clients = {share.client for share in closed.shares}
        if self.config.privacy.epsilon:
            assert len(clients) == len(closed.shares)
            assert {share.weight for share in closed.shares} <= {1 / 5}
            assert self.spent < closed.epsilon <= self.config.privacy.epsilon
            self.spent = closed.epsilon
        else:
            assert closed.seconds == pytest.approx(self.now - self.first_grant - self.paused_for)
            assert sum(share.weight for share in closed.shares) in (0, pytest.approx(1))
            assert len(clients) >= (1 if closed.cause == "end" else self.schedule.quorum)
        for share in closed.shares:
            assert share.task not in self.counted
            assert share.staleness >= 0
            self.counted[share.task] = closed.round

    def settle(self):
        for _ in range(10):
            if not (facts := self.rules.decide(self.now)):
                return
            for fact in facts:
                self.commit(fact)
        pytest.fail("decide does not come to rest")

    def offer(self, update):
        before = copy.deepcopy((self.state, self.rules.present))
        try:
            self.rules.check(update)
        except Refused:
            return False
        finally:
            assert (self.state, self.rules.present) == before
        assert self.rules.receipt(update.client, update.task) is None
        self.commit(update)
        self.receipts[update.task] = self.state.version + 1
        self.trained_on.add((update.client, update.version))
        return True

    def answer(self, task, norm=1.0, examples=10, late_pull=False):
        version = self.state.version if late_pull else task.version
        return Update(task.id, task.client, version, examples, self.now, norms={"shallow": norm})

    @initialize(reports=st.dictionaries(NAMES, REPORTS, min_size=2))
    def start(self, reports):
        for name, report in reports.items():
            self.arrive(name, report, restarted=False)

    @rule(name=NAMES, report=REPORTS, restarted=st.booleans())
    def arrive(self, name, report, restarted):
        self.sessions[name] += restarted
        self.rules.arrive(name, str(self.sessions[name]), report, self.now)
        self.settle()

    @rule(name=NAMES, report=st.none() | REPORTS)
    def report_or_leave(self, name, report):
        self.rules.report(name, report) if report else self.rules.leave(name)
        self.settle()

    @precondition(open_tasks)
    @rule(
        picks=st.lists(PICK, min_size=1, max_size=5),
        seconds=st.sampled_from([1, 0, 30]),
        norm=st.sampled_from([1, 0, 10, 1e12]),
        examples=st.sampled_from([10, 1, 10**12]),
        late_pull=st.booleans(),
    )
    def submit(self, picks, seconds, **update):
        for pick in picks:
            self.wait(seconds)
            if not self.open_tasks():
                return
            task = self.pick_task(pick)
            if self.offer(sent := self.answer(task, **update)):
                self.settle()
                assert self.rules.receipt(task.client, task.id) == self.receipts[task.id]
                assert not self.offer(sent)
            else:
                assert self.config.weighting.guard
                self.commit(TaskDropped(task.client, "refused", self.now))
                self.settle()

    @precondition(open_tasks)
    @rule(pick=PICK, fault=st.sampled_from(FAULTS))
    def submit_wrongly(self, pick, fault):
        assert not self.offer(replace(self.answer(self.pick_task(pick)), **fault))

    @precondition(open_tasks)
    @rule(pick=PICK)
    def skip(self, pick):
        task = self.pick_task(pick)
        self.commit(TaskDropped(task.client, "skipped", self.now))
        assert not self.offer(self.answer(task))
        self.settle()

    @rule(seconds=st.sampled_from([0.1, 1, 20, 700]))
    def wait(self, seconds):
        end = self.now + seconds
        while (deadline := self.rules.next_deadline(self.now)) <= end:
            assert deadline > self.now
            self.now = deadline
            self.settle()
        self.now = end

    @precondition(lambda self: not self.state.ended)
    @rule()
    def pause_or_resume(self):
        self.commit(Paused(self.paused_at is None, self.now))
        if self.paused_at is None:
            self.paused_at = self.now
        else:
            self.paused_at, self.paused_for = None, self.paused_for + self.now - self.paused_at
        self.settle()

    @precondition(lambda self: self.state.version and not self.state.ended)
    @rule(pick=PICK)
    def roll_back(self, pick):
        in_flight = [self.answer(task, late_pull=True) for task in self.state.tasks.values()]
        for fact in self.rules.roll_back(pick % self.state.version, self.now):
            self.commit(fact)
        self.settle()
        assert not any(map(self.offer, in_flight))
        assert not self.state.buffer

    @rule(snapshot=st.booleans(), returning=st.sets(NAMES))
    def crash(self, snapshot, returning):
        if snapshot:
            self.snapshot, self.journal = json.dumps(STATE.dump_python(self.state)), []
        state = STATE.validate_python(json.loads(self.snapshot))
        for record in self.journal:
            state.apply(FACT.validate_json(record))
        assert list(state.members) == list(self.state.members)  # the guard depends on their order
        assert state == self.state
        self.rules = federation_for(self.config, state, ())
        self.commit(Restarted(self.now))
        self.settle()
        for name in sorted(returning):
            self.arrive(name, Report(10, 0), restarted=False)

    @invariant()
    def nothing_is_due_before_the_next_deadline(self):
        deadline = min(self.rules.next_deadline(self.now), self.now + 1e6)
        for moment in (self.now, (self.now + deadline) / 2, math.nextafter(deadline, 0)):
            assert moment >= deadline or not self.rules.decide(moment)

    @invariant()
    def each_receipt_is_in_its_round_or_in_the_buffer(self):
        buffered = [(task.id, self.state.version + 1) for task, _ in self.state.buffer]
        assert sorted([*self.counted.items(), *buffered]) == sorted(self.receipts.items())

    @rule()
    def enough_willing_clients_close_a_round(self):
        able = [c for c in self.rules.present.values() if c.report.examples != 0]
        if len(able) < max(self.schedule.quorum, self.schedule.min_clients):
            return
        if self.paused_at is not None:
            self.pause_or_resume()
        version = self.state.version
        while self.state.version == version and not self.state.ended:
            if tasks := self.open_tasks():
                if not self.offer(self.answer(tasks[0], norm=0)):
                    pytest.fail("an honest update was refused")
            else:
                self.now = self.rules.next_deadline(self.now)
                assert self.now < math.inf, f"deadlock, awaiting {self.rules.awaiting()}"
            self.settle()


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("trisafed", {}),
        ("trisafed", {"schedule.concurrency": 2, "schedule.quorum": 2, "stop.seconds": 1500}),
        ("fedavg", {"stop.rounds": 4, "schedule.min_clients": 3}),
        ("fedavg", {"schedule.concurrency": 3, "schedule.quorum": 2, "schedule.round_seconds": 9}),
        ("trisafed", PRIVATE | {"privacy.rounds": 6}),
        ("fedbuff", {"schedule.concurrency": 3}),
        ("fedasync", {}),
        ("paper", {}),
        ("paper", {"schedule.quorum": 2}),
    ],
)
def test_the_rules_keep_their_invariants_and_replay_exactly(preset, changes):
    config = load_settings(preset, overrides=changes)
    # A third of the profile's number, so that a longer hunt needs only another profile.
    effort = settings(max_examples=settings().max_examples // 3, stateful_step_count=30)
    run_state_machine_as_test(lambda: Run(config), settings=effort)
