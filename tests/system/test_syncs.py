"""What a power cut would leave, told from the server's own system calls."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import PATIENCE, ROOT, wait_for
from tests.models import three
from tests.raw_client import RawClient

pytestmark = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")

CALLS = "trace=/write|truncate|rename|sync"
JOURNAL = "run.db-wal"


@pytest.fixture
def address(tmp_path):
    """Of a server that runs under strace."""
    log = tmp_path / "log"
    strace = ["strace", "-f", "-y", "--seccomp-bpf", "-e", CALLS, "-o", tmp_path / "trace"]
    server = [sys.executable, "-m", "trisafed.cli", "server", "--model", "tests.models:three"]
    flags = ["--insecure", "--listen", "127.0.0.1:0", "--state", tmp_path / "state"]
    # With a quorum, the first update is stored by itself, and no round's close follows it.
    flags += ["--preset", "fedavg", "--set", "schedule.quorum=2"]
    with log.open("w") as file:
        process = subprocess.Popen(
            [*strace, *server, *flags], cwd=ROOT, stderr=file, start_new_session=True
        )
    try:
        yield wait_for(lambda: re.search(r"listening on (\S+)", log.read_text()))[1]
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait(PATIENCE)


def commits(folder):
    """For each sync of the journal: the run's files that are by then safe, and those at risk."""
    state, safe, at_risk, found = folder / "state", set(), set(), []
    for call, arguments in re.findall(r"^\d+ +(\w+)\((.*)", (folder / "trace").read_text(), re.M):
        names = re.findall(
            rf'[<"]{re.escape(str(state))}/((?:uploads|models|run)[^>"]*)', arguments
        )
        if not names:
            continue
        if names[0].startswith("run"):
            if names[0] == JOURNAL and "sync" in call:
                found.append((set(safe), set(at_risk)))
        elif "sync" in call:
            at_risk.discard(names[0])
            safe.add(names[0])
        elif "rename" in call and len(names) == 2:
            for files in (safe, at_risk):
                if names[0] in files:
                    files ^= set(names)
            at_risk.add(str(Path(names[1]).parent))
        else:
            at_risk.add(names[0])
    return found


def test_a_receipt_and_a_snapshot_rest_only_on_what_is_synced(address, tmp_path):
    a, b = (RawClient(address, name, three()) for name in "ab")
    tasks = a.task(), b.task()

    assert a.push(a.chunks(tasks[0])) == 1
    (upload,) = (tmp_path / "state/uploads").iterdir()
    assert f"uploads/{upload.name}" in commits(tmp_path)[-1][0]

    assert b.push(b.chunks(tasks[1])) == 1
    wait_for(lambda: any(name.startswith("models/snapshot-1") for name in commits(tmp_path)[-1][0]))
    assert not any(at_risk for _, at_risk in commits(tmp_path))
