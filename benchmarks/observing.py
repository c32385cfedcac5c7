"""How much longer does a round take with every way of watching it turned on?

python -m benchmarks.observing

Clients do no training, so a round is all exchange, and the cost of watching shows at its largest.
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.harness import Lab, wait_for
from tests.models import adding, layered
from tests.watching import get

_CLIENTS = 4
_WARM_UP_SECONDS = 1
_OFF = {"observe.dashboard": "none"}
_ON = {"observe.tensorboard": "curves", "observe.log": "json"}


def seconds_a_round(folder, watched, seconds):
    lab = Lab(folder)
    try:
        server = lab.server(layered, "--min-clients", _CLIENTS, settings=_ON if watched else _OFF)
        work = adding(0.001, metrics={"loss": 1, "accuracy": 0.5})
        for number in range(_CLIENTS):
            server.client(f"client-{number}", layered, work, state=folder / "devices")
        url = server.wait_for_log(r'dashboard: ([^"]+)')[1] if watched else None
        wait_for(lambda: server.status()["round"])
        began = time.monotonic()
        for second in range(1, _WARM_UP_SECONDS + seconds + 1):
            if url:  # as often as the page asks, and more often than Prometheus does
                get(url, "api/run")
                get(url, "metrics")
                server.status()
            time.sleep(max(0, began + second - time.monotonic()))
        times = [closed["seconds"] for closed in server.rounds()]
    finally:
        for process in lab.processes:
            process.kill()
    times = [at for at in times if at > times[0] + _WARM_UP_SECONDS]
    return (times[-1] - times[0]) / (len(times) - 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--seconds", type=int, default=4, help="how long each run is timed")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    ratios = []
    # Each side goes first in turn, so that a machine that drifts favours neither.
    for order in itertools.islice(itertools.cycle([(False, True), (True, False)]), options.pairs):
        took = {}
        for watched in order:
            with tempfile.TemporaryDirectory(prefix="trisafed-observing-") as folder:
                took[watched] = seconds_a_round(Path(folder), watched, options.seconds)
        ratios.append(took[True] / took[False])
        print(f"off {took[False] * 1e3:.2f} ms, on {took[True] * 1e3:.2f} ms a round", flush=True)
    print(f"on / off: {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
