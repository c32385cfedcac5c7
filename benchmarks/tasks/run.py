"""One problem under one method, through real processes, on a fixed budget of client work."""

import math
import multiprocessing
import random
import time
from contextlib import closing
from functools import partial

import torch
from safetensors.torch import load_file

from benchmarks.tasks.problems import PROBLEMS, pooled
from trisafed.cli.demo.processes import Processes
from trisafed.client import Client
from trisafed.common.configuration import load_settings, parse_assignments
from trisafed.server.daemon import serve
from trisafed.server.export import export
from trisafed.server.observing.status import read_status

# The presets differ in these, and the comparison is not about them.
SAME_TRAINER = {"train.epochs": 1, "train.lr": 0.05, "train.batch_size": 32}


def run(name, sites, method, seed, jitter, folder):
    """`method` is "central", or a preset followed by any settings: "trisafed,layers.phase=1"."""
    torch.set_num_threads(1)  # a process that has used OpenMP's threads must not fork
    torch.manual_seed(seed)
    problem = PROBLEMS[name](sites)
    model, parts = problem.build(), problem.sites
    preset, *assignments = method.split(",")
    if preset == "central":  # FedAvg with one site is that site's own training
        preset, parts = "fedavg", [pooled(parts)]
    values = SAME_TRAINER | {
        "server.state": folder,
        "server.listen": "127.0.0.1:0",
        "server.insecure": True,
        "schedule.min_clients": len(parts),
        "evaluation.every": 10**9,  # the final model only
    }
    values |= parse_assignments(assignments)
    work = problem.passes * sum(map(len, parts))
    budget = multiprocessing.Value("q", work)
    with closing(Processes(folder)) as processes:
        listening, tell = multiprocessing.Pipe(duplex=False)

        def start_server(more):
            settings = load_settings(preset, None, values | more)
            job = partial(serve, settings, model, problem.evaluate, tell.send)
            return processes.start("server", job)

        server = start_server({})
        while not listening.poll(0.05):
            processes.require_healthy()
        site = partial(_site, problem, model, listening.recv(), folder, budget, jitter)
        for client in [
            processes.start(f"site-{number}", partial(site, number, part, seed))
            for number, part in enumerate(parts)
        ]:
            _wait(client, processes)
        server.terminate()
        server.join()
    # Started again with its time up, the server closes the open round and scores the result.
    with closing(Processes(folder)) as processes:
        _wait(start_server({"stop.seconds": 1e-9}), processes)
    status = read_status(folder)
    return {
        "score": _checked_score(problem, model, status, folder),
        "metric": problem.metric,
        "work": 1 - budget.value / work,
        **{key: status[key] for key in ("round", "bytes_up", "bytes_down")},
    }


def _site(problem, model, address, folder, budget, jitter, number, data, seed):
    torch.manual_seed(1000 * seed + number)
    delays = random.Random(1000 * seed + number)
    one_pass = problem.loop(model, data)
    labels = (lambda: data.targets) if problem.has_classes else None
    name = f"site-{number}"
    for task in Client(
        address, model, labels=labels, insecure=True, name=name, state=folder / name
    ):
        with budget.get_lock():
            if budget.value < len(data):
                return
            budget.value -= len(data)
        started = time.monotonic()
        one_pass(task)
        time.sleep((time.monotonic() - started) * (jitter ** delays.random() - 1))
        task.submit(len(data))


def _wait(process, processes):
    while process.is_alive():
        process.join(0.2)
        processes.require_healthy()


def _checked_score(problem, model, status, folder):
    export(folder, folder / "model.safetensors")
    model.load_state_dict(load_file(folder / "model.safetensors"), strict=True)
    found, reported = problem.evaluate(model)[1][problem.metric], status["metrics"][problem.metric]
    if not math.isclose(found, reported, rel_tol=1e-6):
        raise AssertionError(f"the exported model scores {found}, but the run reported {reported}")
    return found
