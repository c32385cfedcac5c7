"""Many rounds with clients coming and going: does anything grow?

python -m benchmarks.soak --rounds 10000
"""

import argparse
import ctypes
import itertools
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from statistics import median

import psutil
import torch

from tests.harness import PATIENCE, Lab, wait_for
from tests.models import holding, shift
from trisafed.client import Client
from trisafed.server.storage.database import Database

_VISITORS = 4
_ROUNDS_A_CHANGE = 20
# How far the last fifth of the run may lie above the second. The first is for caches to fill.
# Objects rise and fall by thousands between full collections; one leaked a round would add 6,000.
_SLACK = {"MB": 2, "threads": 2, "descriptors": 3, "files": 16, "kB": 500, "objects": 5000}


def small():
    return holding(early=torch.zeros(1024), late=torch.zeros(8192))


def _publish_heap():
    """Resident memory moves with the allocator's spare room. What is in use shows a leak sooner."""

    class Mallinfo(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    while True:
        counts = mallinfo().counts  # 4 is hblkhd, and 7 is uordblks
        Path("heap", str(os.getpid())).write_text(
            f"{counts[4] + counts[7]} {sys.getallocatedblocks()}"
        )
        time.sleep(0.1)


def watched():
    """The model of a process whose heap is measured."""
    # pathlib interns each file's name, and that churn makes CPython double its table of such
    # strings once, by 2 MB, at some late round. Have it happen now, so that the check stays tight.
    for number in range(200_000):
        sys.intern(f"passing {number}")
    threading.Thread(target=_publish_heap, daemon=True).start()
    return small()


def _take_part(invite, state, model, tasks):
    client = Client(invite, model, evaluate=lambda _: (1, {"loss": random.random()}), state=state)
    for task in itertools.islice(client, tasks):
        shift(model, random.uniform(-1, 1))
        task.submit(examples=10, metrics={"loss": 1})


def _usage(who, pid, heaps):
    process, heap = psutil.Process(pid), heaps / str(pid)
    in_use, blocks = map(int, wait_for(lambda: heap.exists() and heap.read_text()).split())
    return {
        f"{who} resident MB": process.memory_info().rss / 1e6,
        f"{who} malloc in use kB": in_use / 1e3,
        f"{who} Python objects": blocks,
        f"{who} threads": process.num_threads(),
        f"{who} descriptors": process.num_fds(),
    }


def _folder(who, path):
    sizes = []
    for file in path.rglob("*"):
        with suppress(FileNotFoundError):
            if file.is_file() and file.name != "run.db":
                sizes.append(file.stat().st_size)
    return {f"{who} files": len(sizes), f"{who} kB": sum(sizes) / 1e3}


def _run_db(database):
    # Without the tables `rounds`, `scores` and `activity`, which are the history.
    query = "SELECT sum(pgsize) FROM dbstat WHERE name IN ('meta', 'journal', 'clients')"
    return {"run.db without history kB": database._sql.execute(query).fetchone()[0] / 1e3}


def soak(lab, rounds, seed):
    """Returns samples, each a dict of measures, and counts of what the visitors did."""
    (heaps := lab.folder / "heap").mkdir()
    # The module's own name is __main__ when it is run.
    server = lab.server("benchmarks.soak:watched", insecure=False)
    devices, chance = lab.folder / "devices", random.Random(seed)

    def start(name, build, tasks=None):
        invite = server.invite(name)
        return lab.spawn(lambda: _take_part(invite, devices, build(), tasks), name)

    resident, visitors = start("resident", watched), {}
    samples, counts, now = [], Counter(), 0
    with closing(Database(server.state)) as database:
        while now < rounds:
            name = f"visitor-{chance.randrange(_VISITORS)}"
            if visitor := visitors.get(name):
                counts["kills" if visitor.is_alive else "clean leaves"] += 1
                assert visitor.is_alive or visitor.wait() == 0, visitor.log
                visitor.kill()
            visitors[name] = start(name, small, chance.choice([None, chance.randint(1, 20)]))
            goal, deadline = now + _ROUNDS_A_CHANGE, time.monotonic() + PATIENCE
            while (now := (database.last_round() or {}).get("round", 0)) < goal:
                assert time.monotonic() < deadline, f"hang in round {now}"
                time.sleep(0.02)
            samples.append(
                _usage("server", server.pid, heaps)
                | _folder("state folder without run.db", server.state)
                | _run_db(database)
                | _usage("client", resident.pid, heaps)
                | _folder("clients' folder", devices)
            )
    counts["rounds"] = now
    counts["updates of the long-lived client"] = server.wait_for_client("resident")["updates"]
    counts["run.db kB"] = (server.state / "run.db").stat().st_size // 1000
    return samples, counts


def report(samples):
    """Prints the median of each fifth of the run. Returns the measures that grew."""
    edges = [len(samples) * number // 5 for number in range(6)]
    grown = []
    for measure in samples[0]:
        fifths = [median(s[measure] for s in samples[a:b]) for a, b in itertools.pairwise(edges)]
        print(f"{measure:36}", *(f"{value:10.1f}" for value in fifths))
        if fifths[-1] > fifths[1] + _SLACK[measure.split()[-1]]:
            grown.append(measure)
    return grown


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory(prefix="trisafed-soak-") as folder:
        lab = Lab(Path(folder))
        try:
            samples, counts = soak(lab, options.rounds, options.seed)
        finally:
            for process in lab.processes:
                process.kill()
    for label, count in counts.items():
        print(f"{count:8,}  {label}")
    if grown := report(samples):
        sys.exit(f"grew: {', '.join(grown)}")


if __name__ == "__main__":
    main()
