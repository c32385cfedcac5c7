"""python -m benchmarks.damage --seed 1 --changes 1000"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

from benchmarks.damage.changes import CHANGES
from benchmarks.damage.moments import make_moments
from benchmarks.damage.trials import Trials
from tests.harness import Lab

parser = argparse.ArgumentParser(description="Damage state folders, and see what they give.")
parser.add_argument("--seed", type=int, default=1, help="chooses the moments and the changes")
parser.add_argument("--changes", type=int, default=1000)
options = parser.parse_args()

os.environ["OMP_NUM_THREADS"] = "1"
random = Random(options.seed)
with tempfile.TemporaryDirectory(prefix="trisafed-damage-") as folder:
    lab = Lab(Path(folder))
    try:
        # Long enough for SQLite to fold its log in, and to start it again from the top.
        moments = make_moments(lab, 150, 12, random)
    finally:
        for process in lab.processes:
            process.kill()
    counts, failures = Trials(moments, lab.folder / "damaged").run(options.changes, random)

rows = Counter()
for (use, _, outcome), count in counts.items():
    rows[use, outcome] += count
print("| use | outcome |", " | ".join(CHANGES), "| all |")
for (use, outcome), total in sorted(rows.items()):
    cells = (counts[use, kind, outcome] for kind in CHANGES)
    print("|", " | ".join(map(str, (use, outcome, *cells, total))), "|")
sys.exit("\n".join(failures) or None)
