"""Setting a simulation up, and running it."""

import logging
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import check_writable
from trisafed.common.settings import Settings
from trisafed.common.supervised import size_of
from trisafed.common.tensors import describe
from trisafed.server.export import save_global_model
from trisafed.server.learning.planning import plan_layout, read_weights
from trisafed.server.rules.facts import Fact
from trisafed.simulator.device import Player
from trisafed.simulator.engine import Engine, Stage
from trisafed.simulator.fleet import Fleet
from trisafed.simulator.hub import Hub
from trisafed.simulator.lockers import Lockers
from trisafed.simulator.partition import classes_of
from trisafed.simulator.problem import Problem, load_problem
from trisafed.simulator.repeatable import generators_kept, one_thread
from trisafed.simulator.result import Result
from trisafed.simulator.scenario import Scenario
from trisafed.simulator.workers import Machines, workers

log = logging.getLogger("trisafed")


def simulate(
    scenario: Scenario,
    settings: Settings | None = None,
    *,
    seed: int = 0,
    problem: Problem | None = None,
    machines: Machines | None = None,
    save: Path | None = None,
    on_fact: Callable[[Fact], object] = lambda _: None,
) -> Result:
    """The same arguments give the same result, on any number of workers.

    `problem` stands in for the scenario's model, data and loop. `save` is for the final model.
    `on_fact` hears of each task granted and each round closed.
    """
    settings = as_simulated(settings or scenario.settings_for(), scenario, seed)
    machines = machines or Machines()
    if save:
        check_writable(save)
    with generators_kept(), one_thread(), tempfile.TemporaryDirectory() as folder:
        problem = problem or load_problem(scenario, settings.data, seed)
        layout = plan_layout(describe(problem.module), settings.layers)
        hub = Hub(layout, read_weights(layout, problem.module.state_dict()), settings)
        targets = problem.targets()
        fleet = Fleet(scenario, classes_of(targets, size_of(problem.train)), seed, problem.sites)
        slots = min(settings.schedule.concurrency or scenario.devices, scenario.devices)
        lockers = Lockers(Path(folder))
        with workers(partial(Player, problem, layout, machines.device), machines, slots) as submit:
            stage = Stage(
                scenario,
                settings,
                seed,
                slots,
                hub,
                fleet,
                targets,
                size_of(problem.test),
                submit,
                lockers,
                on_fact,
            )
            result, weights = Engine(stage).run()
    if result.metric not in result.final.metrics:
        log.warning("the final score has no usable '%s'", result.metric)
    if settings.evaluation.metric and result.question:
        log.warning("no score could choose the best model: %s", result.question)
    if not result.final.round:
        log.warning("no round closed in %g s, so the model is untrained", result.final.seconds)
    if save:
        metadata = {"schema": problem.schema.model_dump_json()} if problem.schema else {}
        save_global_model(save, layout, weights, metadata)
    return result


def as_simulated(settings: Settings, scenario: Scenario, seed: int) -> Settings:
    """With the seed, and with the scenario's end unless the settings have their own."""
    schedule, stop = settings.schedule, settings.stop
    if (needed := max(schedule.min_clients, schedule.quorum)) > scenario.devices:
        raise TrisaFedError(
            f"the schedule needs {needed} of the scenario's {scenario.devices} devices"
        )
    if not (stop.seconds or stop.rounds or stop.epochs):
        stop = stop.model_copy(update={"seconds": scenario.seconds, "rounds": scenario.rounds})
    if not (stop.seconds or stop.rounds or stop.epochs):
        raise TrisaFedError("a simulation needs an end: give `seconds` or `rounds`")
    selection = settings.selection.model_copy(update={"seed": settings.selection.seed + seed})
    return settings.model_copy(update={"stop": stop, "selection": selection})
