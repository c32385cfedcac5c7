"""Many runs at once, each kept on disk so that none is made twice."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from pydantic import TypeAdapter

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import check_writable, write_private
from trisafed.common.settings import Settings
from trisafed.simulator.fingerprints import fingerprint
from trisafed.simulator.problem import Problem, load_data, load_problem
from trisafed.simulator.result import Result
from trisafed.simulator.scenario import Scenario
from trisafed.simulator.session import as_simulated, simulate
from trisafed.simulator.workers import Machines, workers

log = logging.getLogger("trisafed")

_RESULT = TypeAdapter(Result)


@dataclass(frozen=True)
class Trial:
    scenario: Scenario
    settings: Settings
    seed: int

    def file_name(self, device: str) -> str:
        settings = as_simulated(self.settings, self.scenario, self.seed)
        return f"{fingerprint(self.scenario, settings, self.seed, device)}.json"


class _Runner:
    def run(self, trial: Trial, problem: Problem, device: str) -> Result:
        alone = Machines(workers=1, device=device)
        return simulate(
            trial.scenario, trial.settings, seed=trial.seed, problem=problem, machines=alone
        )


def run_trials(trials: Sequence[Trial], folder: Path, machines: Machines) -> Iterator[Result]:
    """Their results, in order. Each worker takes whole runs, which wastes no core on waiting."""
    paths = [folder / trial.file_name(machines.device) for trial in trials]
    missing = {path: trial for path, trial in zip(paths, trials, strict=True) if not path.exists()}
    if kept := sum(path not in missing for path in paths):
        log.info("%d of the %d runs are already in %s", kept, len(paths), folder)
    if missing:
        _make_room_for(next(iter(missing)))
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


def _make_room_for(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TrisaFedError(f"cannot make the folder {path.parent}: {error.strerror}") from error
    check_writable(path)


def _keep(path: Path, answer: Future[Result]) -> None:
    if not answer.cancelled() and not answer.exception():
        write_private(path, _RESULT.dump_json(answer.result()).decode())
