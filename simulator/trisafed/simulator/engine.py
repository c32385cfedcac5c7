"""The virtual clock, and what the devices do by it."""

import heapq
import itertools
import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from trisafed.client.change_watch import ChangeWatch
from trisafed.client.statistics import Census, Reporter
from trisafed.common.errors import Refused, TrisaFedError
from trisafed.common.layout import Array
from trisafed.common.settings import Settings
from trisafed.server.network.messages import report_from_proto, task_to_proto
from trisafed.server.rules.claims import Report
from trisafed.server.rules.facts import Fact, RoundClosed, Task, TaskDropped
from trisafed.simulator.curve import Curve
from trisafed.simulator.device import Job, Upload
from trisafed.simulator.fleet import Fleet
from trisafed.simulator.hub import Hub
from trisafed.simulator.lockers import Lockers
from trisafed.simulator.result import Point, Result
from trisafed.simulator.scenario import Scenario
from trisafed.simulator.workers import Submit

_DRIFT_STEPS = 10
_FAILURES_IN_A_ROW = 200
_FAILURES_FOR_EACH_SLOT = 5  # where many train at once, the quick failures all come first
_IDLE_SWITCHES = 20_000


@dataclass
class _Device:
    number: int
    name: str
    reporter: Reporter
    session: int = 0  # odd while it is on
    held: frozenset[bytes] = frozenset()
    trained_on: Census | None = None
    positions: list[int] = field(default_factory=list)
    watch: ChangeWatch = field(default_factory=ChangeWatch)


@dataclass(frozen=True)
class Stage:
    """All that a simulation is played with."""

    scenario: Scenario
    settings: Settings
    seed: int
    slots: int  # how many devices may train at once
    hub: Hub
    fleet: Fleet
    targets: Array | None
    tests: int  # examples to score on
    submit: Submit
    lockers: Lockers
    on_fact: Callable[[Fact], object]


class Engine:
    """Jobs start when their task is granted, and are awaited only when the clock gets there."""

    def __init__(self, stage: Stage) -> None:
        self._stage, self._fleet, self._rules = stage, stage.fleet, stage.hub.rules
        self._devices = [
            _Device(*entry, Reporter(stage.settings.selection.sre))
            for entry in enumerate(stage.fleet.names)
        ]
        self._by_name = {device.name: device for device in self._devices}
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._now, self._bytes_up, self._bytes_down, self._failures = 0.0, 0, 0, 0
        self._idle_switches = 0
        self._most_failures = max(_FAILURES_IN_A_ROW, _FAILURES_FOR_EACH_SLOT * stage.slots)
        self._curve = Curve(
            stage.hub, stage.scenario, stage.settings, stage.submit, stage.tests, stage.lockers
        )

    def run(self) -> tuple[Result, list[Array]]:
        """The result, and the final model."""
        state = self._stage.hub.state
        self._set_going()
        while not state.ended:
            if not (facts := self._rules.decide(self._now)):
                self._pass_time()
            for fact in facts:
                self._carry_out(fact)
        model, weights = self._curve.finish(self._point(), state.ended.deliver_best)
        board = self._curve.board
        members = [state.members.get(device.name) for device in self._devices]
        result = Result(
            ended=state.ended.reason,
            metric=board.metric(model) or next(iter(model.names), "loss"),
            question=board.question_about(model, with_target=True),
            goal=self._stage.settings.evaluation.goal,
            final=replace(self._point(), metrics=model.metrics),
            curve=self._curve.points,
            updates=[member.updates if member else 0 for member in members],
            discarded=sum(member.discarded for member in members if member),
            epsilon=self._rules.epsilon(),
            model_round=model.round,
        )
        return result, weights

    # The clock

    def _after(self, seconds: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now + seconds, next(self._order), event))

    def _pass_time(self) -> None:
        next_event = self._events[0][0] if self._events else math.inf
        deadline = self._rules.next_deadline(self._now)
        then = min(next_event, deadline)
        if then == math.inf:
            raise self._deadlock()
        if self._curve.next_time <= then:
            self._now = self._curve.next_time
            self._curve.score(self._point())
            if self._now < then:
                return
        self._note_idling(deadline)
        self._now = then
        if next_event == then:
            heapq.heappop(self._events)[2]()

    def _note_idling(self, deadline: float) -> None:
        """Devices that only go on and off keep the clock running, and may never start anything."""
        switches = len(self._devices) if self._stage.scenario.dropouts else 0
        is_idle = deadline == math.inf and len(self._events) == switches
        self._idle_switches = self._idle_switches + 1 if is_idle else 0
        if self._idle_switches > _IDLE_SWITCHES + 2 * switches:
            raise self._deadlock()

    def _deadlock(self) -> TrisaFedError:
        return TrisaFedError(f"this run would wait for ever, for {self._rules.awaiting()}")

    def _point(self) -> Point:
        return Point(self._now, self._stage.hub.state.version, self._bytes_up, self._bytes_down, {})

    def _rng(self, *key: int) -> np.random.Generator:
        """A stream for each use, so that no draw depends on the order of the others."""
        return np.random.default_rng([self._stage.seed, *key])

    # Devices, and their data

    def _set_going(self) -> None:
        scenario = self._stage.scenario
        for device in self._devices:
            device.held = self._stage.hub.frozen_stamps
            away = scenario.dropouts
            if (
                away
                and self._rng(0, device.number).random() * (away.online + away.offline)
                > away.online
            ):
                self._switch_later(device)
            else:
                self._switch(device)
        if scenario.growth.every != "round":
            self._after(scenario.growth.every, self._grow)
        if drift := scenario.drift:
            for step in range(1, _DRIFT_STEPS + 1):
                examples = math.ceil(drift.examples * step / _DRIFT_STEPS)
                self._after(
                    drift.at + drift.seconds * step / _DRIFT_STEPS, partial(self._drift, examples)
                )

    def _switch(self, device: _Device) -> None:
        """On or off. Going off loses the task in hand, and all that a process keeps in memory."""
        device.session += 1
        if device.session % 2:
            self._rules.arrive(device.name, str(device.session), self._report(device), self._now)
        else:
            self._rules.leave(device.name)
            device.held, device.positions = self._stage.hub.frozen_stamps, []
            self._stage.lockers.drop_residuals(device.number)
        self._switch_later(device)

    def _switch_later(self, device: _Device) -> None:
        if away := self._stage.scenario.dropouts:
            mean = away.online if device.session % 2 else away.offline
            seconds = self._rng(1, device.number, device.session).exponential(mean)
            self._after(seconds, partial(self._switch, device))

    def _grow(self) -> None:
        if self._fleet.is_growing:
            self._report_anew(self._fleet.grow())
            if (every := self._stage.scenario.growth.every) != "round":
                self._after(every, self._grow)

    def _drift(self, examples: int) -> None:
        self._report_anew(self._fleet.drift(examples))

    def _report_anew(self, numbers: list[int]) -> None:
        for device in (self._devices[number] for number in numbers):
            self._rules.report(device.name, self._report(device))

    def _census(self, device: _Device) -> Census:
        indices, targets = self._fleet.holding(device.number), self._stage.targets
        return Census(len(indices)) if targets is None else Census.of(targets[indices])

    def _report(self, device: _Device) -> Report:
        return report_from_proto(device.reporter.report(self._census(device), device.trained_on))

    # Tasks

    def _carry_out(self, fact: Fact) -> None:
        self._stage.hub.apply(fact)
        match fact:
            case Task():
                self._start(self._by_name[fact.client], fact)
            case TaskDropped(cause="restarted"):
                self._note_failure("devices go off before they finish")
            case RoundClosed():
                if self._curve.is_due_after(fact.round):
                    self._curve.score(self._point())
                if self._stage.scenario.growth.every == "round":
                    self._grow()
        self._stage.on_fact(fact)

    def _start(self, device: _Device, task: Task) -> None:
        stage, rng = self._stage, self._rng(2, task.id)
        edition, indices = stage.hub.publisher.latest, self._fleet.holding(device.number)
        message = task_to_proto(task, stage.hub.model.layout, stage.settings)
        size = sum(map(len, edition.stream(device.held)))
        self._bytes_down += size
        device.held = frozenset(encoded.part.stamp for encoded in edition.parts)
        seed = int(rng.integers(2**63))
        job = Job(
            message.SerializeToString(),
            list(edition.stream(stage.hub.frozen_stamps)),
            indices,
            self._census(device),
            stage.lockers.take(device.number),
            device.positions,
            device.watch,
            self._fleet.training_seconds(device.number, 1, rng),
            stage.scenario.attack if device.number in self._fleet.attackers else None,
            seed,
        )
        # Only the job can tell how long it took. Asking no sooner than need be lets others start.
        least = min(len(indices) * job.seconds_per_example, task.seconds / 2 or math.inf)
        trained = partial(self._send, device, job.census, stage.submit("train", job), least)
        self._unless_off(device, self._fleet.download_seconds(device.number, size) + least, trained)

    def _unless_off(self, device: _Device, seconds: float, event: Callable[[], None]) -> None:
        session = device.session
        self._after(seconds, lambda: event() if device.session == session else None)

    def _send(self, device: _Device, census: Census, answer: Future[Upload], passed: float) -> None:
        upload = answer.result()
        device.positions, device.watch = upload.positions, upload.watch
        seconds = max(0, upload.seconds - passed)
        seconds += self._fleet.upload_seconds(device.number, sum(map(len, upload.chunks)))
        self._unless_off(device, seconds, partial(self._deliver, device, census, upload))

    def _deliver(self, device: _Device, census: Census, upload: Upload) -> None:
        self._bytes_up += sum(map(len, upload.chunks))
        if not upload.chunks:
            self._carry_out(TaskDropped(device.name, "skipped", self._now))
            if census.examples:
                self._note_failure("the loop skips them")
            return
        try:
            self._stage.hub.accept(device.name, upload.chunks, self._now)
        except Refused as refusal:
            self._stage.lockers.drop_residuals(device.number)
            self._carry_out(TaskDropped(device.name, "refused", self._now))
            self._note_failure(str(refusal))
        else:
            self._failures, device.trained_on = 0, census
            self._stage.lockers.put(device.number, upload.belongings)
            self._rules.report(device.name, self._report(device))

    def _note_failure(self, cause: str) -> None:
        self._failures += 1
        if self._failures == self._most_failures:
            self._rules.halt(f"{self._failures} tasks in a row failed: {cause}", deliver_best=False)
