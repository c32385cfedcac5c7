"""Making runs, and keeping their scores on disk so that none is made twice."""

import json
import math
import tempfile
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from urllib.parse import quote

from safetensors.torch import load_file

from benchmarks.suite.methods import Method, parse_method
from benchmarks.suite.problems import PROBLEMS
from trisafed.common.files import write_private
from trisafed.simulator import Machines, simulate
from trisafed.simulator.repeatable import one_thread
from trisafed.simulator.workers import workers


@dataclass(frozen=True)
class Trial:
    problem: str
    method: Method
    seed: int

    def play(self):
        """The record of a run. Its score is None if the model ended unusable."""
        benchmark = PROBLEMS[self.problem]
        problem = partial(self.method.problem, benchmark, self.seed)
        model = problem().module
        start = time.process_time()
        scenario, settings = self.method.scenario(benchmark), self.method.settings(benchmark)
        with tempfile.TemporaryDirectory() as folder, one_thread():
            path = Path(folder, "model.safetensors")
            result = _simulate_whole_rounds(scenario, settings, self.seed, problem, path)
            model.load_state_dict(load_file(path))
            (score,) = benchmark.metric.evaluate(model.eval(), benchmark.test())[1].values()
        return asdict(self) | {
            "score": score if math.isfinite(score) else None,
            "rounds": result.final.round,
            "updates": sum(result.updates),
            "bytes": result.final.traffic,
            "ended": result.ended,
            "cpu_seconds": round(time.process_time() - start, 2),
        }

    def path(self, folder):
        return folder / self.problem / f"{quote(self.method.name, safe='')}-{self.seed}.json"

    def kept(self, folder):
        """Its record, unless there is none or the method's name then stood for something else."""
        if not self.path(folder).exists():
            return None
        record = json.loads(self.path(folder).read_text())
        return record if record["method"] == asdict(self.method) else None


def _simulate_whole_rounds(scenario, settings, seed, problem, save):
    """The end of a run closes its last round with the quickest sites alone.

    That can halve a synchronous method's accuracy, which its users avoid by counting rounds. So
    such a run is made again, up to its last whole round.
    """
    play = partial(simulate, scenario, seed=seed, save=save, machines=Machines(workers=1))
    result = play(settings, problem=problem())
    at_once = min(settings.schedule.concurrency or scenario.devices, scenario.devices)
    whole, left_over = divmod(sum(result.updates), at_once)
    if not (settings.schedule.synchronous and whole and left_over):
        return result
    stop = settings.stop.model_copy(update={"rounds": whole, "seconds": scenario.seconds})
    return play(settings.model_copy(update={"stop": stop}), problem=problem())


def run(problem_name, method, seed):
    """The score of one run in this process. `method` is as on the command line."""
    return Trial(problem_name, parse_method(method), seed).play()["score"]


class _Worker:
    def play(self, trial, folder):
        record, path = trial.play(), trial.path(folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_private(path, json.dumps(record))
        return record


def play_all(trials, folder, processes):
    """Yields each record once it is on disk."""
    with workers(_Worker, Machines(workers=processes), max(1, len(trials))) as submit:
        answers = [submit("play", trial, folder) for trial in trials]
        for answer in answers:
            yield answer.result()
