"""Processes, watched from outside. Linux only."""

import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil


def memory_mib(pid: int) -> dict[str, float]:
    """VmHWM, RssAnon, RssFile and the rest. Empty once the process has ended."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return {}
    return {key: int(value) / 1024 for key, value in re.findall(r"(\w+):\s*(\d+) kB", status)}


class Tree:
    """A command's process with its descendants, which end with the `with` block."""

    def __init__(self, command, environment, log: Path) -> None:
        with log.open("w") as output:
            self.root = psutil.Popen(
                command, env=environment, cwd=log.parent, stdout=output, stderr=subprocess.STDOUT
            )
        self._log, self._seen = log, set()

    def processes(self) -> list[psutil.Process]:
        found = [self.root]
        with suppress(psutil.Error):
            found += self.root.children(recursive=True)
        self._seen.update(found)
        return found

    def tail(self) -> str:
        return f"\n{self._log.name} ends with:\n{self._log.read_text(errors='replace')[-3000:]}"

    def require_no_failure(self) -> None:
        if code := self.root.poll():
            raise RuntimeError(f"exit status {code}{self.tail()}")

    def __enter__(self) -> "Tree":
        return self

    def __exit__(self, *_) -> None:
        for process in (*self.processes(), *self._seen):
            with suppress(psutil.Error):
                process.kill()
        self.root.wait()


class Gauge:
    """The peak memory and the CPU time of one role.

    For one process the peak is the kernel's own. For several it is the most that they were seen to
    hold at one moment, with their libraries counted once, which can only err in their favour.
    """

    def __init__(self) -> None:
        self.peak_mib, self.cpu = 0.0, []
        self._seconds = {}

    def sample(self, processes: list[psutil.Process]) -> None:
        if sizes := [size for process in processes if (size := memory_mib(process.pid))]:
            own = sum(size["RssAnon"] + size["RssShmem"] for size in sizes)
            together = own + max(size["RssFile"] for size in sizes)
            self.peak_mib = max(self.peak_mib, together, *(size["VmHWM"] for size in sizes))
        for process in processes:
            with suppress(psutil.Error):
                self._seconds[process] = sum(process.cpu_times()[:2])
        self.cpu.append((time.time(), sum(self._seconds.values())))
