"""python -m benchmarks.faults --seed 1 --kills 200"""

import argparse
import os
import shutil
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from benchmarks.faults.network import best_network
from benchmarks.faults.run import FaultRun
from tests.harness import Lab

parser = argparse.ArgumentParser(description="Kill a federation again and again, and audit it.")
parser.add_argument("--seed", type=int, default=1, help="chooses the faults and their victims")
parser.add_argument("--kills", type=int, default=200, help="at least this many")
parser.add_argument("--clients", type=int, default=5, choices=range(2, 201), metavar="N")
parser.add_argument("--outage", type=float, default=60, help="seconds of the long cut; 0 for none")
options = parser.parse_args()

os.environ["OMP_NUM_THREADS"] = "1"
lab = Lab(Path(tempfile.mkdtemp(prefix="trisafed-faults-")))
print(f"logs, kept if the run fails: {lab.folder}")
with closing(best_network(options.clients)) as network:
    if not network.has_links:
        print("on loopback, with no network faults: they need root, iproute2 and nftables")
    try:
        run = FaultRun(lab, network, options.clients, options.seed)
        run.kill(options.kills)
        if network.has_links and options.outage:
            run.cut_transfers(options.outage)
        wrong = run.finish()
    finally:
        for process in lab.processes:
            process.kill()
for label, count in [*sorted(run.counts.items()), *wrong.items()]:
    print(f"{count:8,}  {label}")
if any(wrong.values()):
    sys.exit("failed")
shutil.rmtree(lab.folder)
