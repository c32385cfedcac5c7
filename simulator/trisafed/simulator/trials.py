"""Many runs at once, each kept on disk so that none is made twice."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

from pydantic import TypeAdapter

from trisafed.common.files import write_private
from trisafed.common.plugins import load_callable
from trisafed.common.settings import Settings
from trisafed.simulator.problem import Problem, load_data, load_problem
from trisafed.simulator.result import Result
from trisafed.simulator.scenario import Scenario
from trisafed.simulator.session import as_simulated, simulate
from trisafed.simulator.workers import Machines, workers

_RESULT = TypeAdapter(Result)


@dataclass(frozen=True)
class Trial:
    scenario: Scenario
    settings: Settings
    seed: int

    def fingerprint(self) -> str:
        """Of all that decides the result, the user's named modules and data files included."""
        scenario = self.scenario.model_dump(exclude={"settings", "contenders", "target"})
        settings = as_simulated(self.settings, self.scenario, self.seed).model_dump(mode="json")
        parts = [version("trisafed"), json.dumps([scenario, settings, self.seed], sort_keys=True)]
        for spec in re.findall(r'"([A-Za-z_][\w.]*:[A-Za-z_][\w.]*)"', parts[1]):
            module = inspect.getmodule(load_callable(spec))
            parts.append(inspect.getsource(module) if module else spec)
        data = Path(self.scenario.data).expanduser()
        for path in sorted([data, *data.rglob("*")]):
            if path.is_file():
                parts.append(f"{path} {path.stat().st_size} {path.stat().st_mtime_ns}")
        return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:24]


class _Runner:
    def run(self, trial: Trial, problem: Problem, device: str) -> Result:
        alone = Machines(workers=1, device=device)
        return simulate(
            trial.scenario, trial.settings, seed=trial.seed, problem=problem, machines=alone
        )


def run_trials(trials: Sequence[Trial], folder: Path, machines: Machines) -> Iterator[Result]:
    """Their results, in order. Each worker takes whole runs, which wastes no core on waiting."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{trial.fingerprint()}.json" for trial in trials]
    missing = {path: trial for path, trial in zip(paths, trials, strict=True) if not path.exists()}
    load = cache(load_data)  # the runs share their data
    problems = [load_problem(t.scenario, t.settings.data, t.seed, load) for t in missing.values()]
    with workers(_Runner, machines, max(1, len(missing))) as submit:
        answers = {
            path: submit("run", trial, problem, machines.device)
            for (path, trial), problem in zip(missing.items(), problems, strict=True)
        }
        for path, answer in answers.items():
            answer.add_done_callback(partial(_keep, path))
        for path in paths:
            if path in answers:
                yield answers[path].result()
            else:
                yield _RESULT.validate_json(path.read_bytes())


def _keep(path: Path, answer: Future[Result]) -> None:
    if not answer.cancelled() and not answer.exception():
        write_private(path, _RESULT.dump_json(answer.result()).decode())
