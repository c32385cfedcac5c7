"""`trisafed simulate` and `trisafed compare`."""

import json
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from trisafed.cli.options import (
    DATA,
    AsJson,
    Assignments,
    Config,
    Label,
    Preset,
    Rounds,
    overrides_from,
)
from trisafed.cli.process import log_to
from trisafed.common.text import byte_count, metric_list

if TYPE_CHECKING:
    from rich.progress import Progress

    from trisafed.simulator import Result, Scenario

app = typer.Typer()

ScenarioName = Annotated[
    str,
    Option(
        "--scenario",
        metavar="FILE.toml",
        help="Or a name: default, drift, hospitals, phones, private, slow-classes, paper,"
        " paper-mnist or paper-cifar10.",
    ),
]
Data = Annotated[str | None, Option(help=f"In place of the scenario's: {DATA}")]
Model = Annotated[
    str | None, Option(help="pkg.mod:build. [default: a built-in that fits the data]")
]
Seconds = Annotated[float | None, Option(metavar="N", help="Stop after this much virtual time.")]
Target = Annotated[
    float | None, Option(metavar="SCORE", help="Report the time to this score, such as 0.8.")
]
Workers = Annotated[int | None, Option(metavar="N", min=1, help="[default: one for each core]")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster, or on auto.")]
Device = Annotated[str, Option(help="Where to train, such as cuda.")]

_USUAL_RIVALS = ["trisafed", "fedavg", "fedyogi", "fedbuff"]


def _set_up(
    name: str,
    assignments: list[str] | None,
    seconds: float | None,
    rounds: int | None,
    **changes: object,
) -> tuple["Scenario", dict[str, object]]:
    """The scenario, and the settings that rank above its own."""
    # Unlike a server that is stopped, a simulation has not done its job.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    from trisafed.simulator import load_scenario

    overrides = overrides_from(assignments, {"stop.rounds": rounds, "stop.seconds": seconds})
    return load_scenario(name).changed(**changes), overrides


@contextmanager
def _progress() -> Iterator["Progress"]:
    """The user's code may print meanwhile, and stdout is for the result."""
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    columns, console = (*Progress.get_default_columns(), TimeElapsedColumn()), Console(stderr=True)
    bars = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    with bars, redirect_stdout(sys.stderr):
        log_to(logging.StreamHandler())  # stderr now leads above the bar
        yield bars


def _describe(result: "Result", target: float | None) -> None:
    final = result.final
    whose = (
        "" if result.model_round == final.round else f" from round {result.model_round}, the best,"
    )
    print(
        f"{metric_list(final.metrics)}{whose} after {final.round} rounds and {final.seconds:.0f} s."
    )
    print(f"Devices sent {byte_count(final.bytes_up)} and received {byte_count(final.bytes_down)}.")
    if reached := result.reached(target):
        cost = f"{reached.seconds:.0f} s and {byte_count(reached.traffic)}"
        print(f"It reached {result.metric} {target:g} after {cost}.")
    elif target is not None:
        print(f"It did not reach and hold {result.metric} {target:g}.")
    print(f"The run ended: {result.ended}.")


@app.command()
def simulate(
    scenario_name: ScenarioName = "default",
    data: Data = None,
    label: Label = None,
    model: Model = None,
    preset: Preset = None,
    config: Config = None,
    assignments: Assignments = None,
    seconds: Seconds = None,
    rounds: Rounds = None,
    target: Target = None,
    seed: Annotated[int, Option(metavar="N", min=0, max=2**32 - 1)] = 0,
    workers: Workers = None,
    ray: Ray = None,
    device: Device = "cpu",
    save: Annotated[
        Path | None, Option(metavar="OUT.safetensors", help="Keep the final model here.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a federation in virtual time, with the real server's rules and the real training."""
    scenario, overrides = _set_up(
        scenario_name,
        assignments,
        seconds,
        rounds,
        data=data,
        label=label,
        model=model,
        target=target,
    )
    from trisafed import simulator
    from trisafed.server.rules.facts import Fact, RoundClosed

    settings = scenario.settings_for(preset, config, overrides)
    stop = simulator.as_simulated(settings, scenario, seed).stop
    with _progress() as progress:
        bar = progress.add_task("starting", total=1)

        def show(fact: Fact) -> None:
            if isinstance(fact, RoundClosed):
                done = max(fact.at / (stop.seconds or 1e300), fact.round / (stop.rounds or 1e300))
                progress.update(
                    bar, completed=done, description=f"round {fact.round}, {fact.at:.0f} s"
                )

        machines = simulator.Machines(workers, ray, device)
        result = simulator.simulate(
            scenario, settings, seed=seed, machines=machines, save=save, on_fact=show
        )
    target = scenario.target_for(result.metric)
    if as_json:
        print(json.dumps(result.summary(target) | {"curve": [p.row() for p in result.curve]}))
    else:
        _describe(result, target)


@app.command()
def compare(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[PRESET]...",
            help=f"[default: the scenario's contenders, or {' '.join(_USUAL_RIVALS)}]",
        ),
    ] = None,
    scenario_name: ScenarioName = "default",
    data: Data = None,
    label: Label = None,
    model: Model = None,
    assignments: Assignments = None,
    seconds: Seconds = None,
    rounds: Rounds = None,
    target: Target = None,
    seeds: Annotated[int, Option(metavar="N", min=1, max=100)] = 3,
    out: Annotated[
        Path, Option(metavar="DIR", help="For the results. The same folder resumes.")
    ] = Path("trisafed-comparison"),
    workers: Workers = None,
    ray: Ray = None,
    device: Device = "cpu",
) -> None:
    """Simulate several presets over several seeds, and write a table, CSV and plots."""
    scenario, overrides = _set_up(
        scenario_name,
        assignments,
        seconds,
        rounds,
        data=data,
        label=label,
        model=model,
        target=target,
    )
    from trisafed import simulator
    from trisafed.simulator.comparison import metric_of, table, write_csv
    from trisafed.simulator.plots import AXES, plot
    from trisafed.simulator.trials import Trial, run_trials

    given = [name.lower() for some in names or () for name in some.split(",") if name]
    settings = {
        name: scenario.settings_for(name, overrides=overrides)
        for name in given or scenario.contenders or _USUAL_RIVALS
    }
    trials = [Trial(scenario, own, seed) for own in settings.values() for seed in range(seeds)]
    with _progress() as progress:
        finished = run_trials(trials, out / "runs", simulator.Machines(workers, ray, device))
        runs = list(progress.track(finished, len(trials), description=f"{len(trials)} runs"))
    results = {name: runs[at * seeds : (at + 1) * seeds] for at, name in enumerate(settings)}
    target = scenario.target_for(metric_of(results))
    text = table(results, target)
    (out / "table.md").write_text(text + "\n", encoding="utf-8")
    write_csv(results, target, out)
    for against in AXES:
        plot(results, target, [against], out / f"{against}.png")
    print(text)
    print(f"\nThe table, CSV files and plots are in {out}.", file=sys.stderr)
