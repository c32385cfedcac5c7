"""A training script, up to its first task: `python -m benchmarks.waits.join MODEL INVITE`."""

import sys
import time
from pathlib import Path

from benchmarks.crowd.server import build
from trisafed.client import Client

if __name__ == "__main__":
    model, invite = build(sys.argv[1]), Path(sys.argv[2])
    began = time.time()
    for _ in Client(invite, model, state=invite.parent):
        print(began, time.time())
        break
