"""Child processes that never outlive the demo."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch

from trisafed.cli import process
from trisafed.common.errors import TrisaFedError

_GRACE_SECONDS = 5


class Processes:
    def __init__(self, logs: Path, log_format: str = "text") -> None:
        self._logs, self._log_format = logs, log_format
        self._children: list[BaseProcess] = []
        # A fork shares the loaded torch and the data, which saves seconds for each process.
        forks = sys.platform == "linux" and multiprocessing.get_start_method() != "spawn"
        self._context = multiprocessing.get_context("fork" if forks else "spawn")

    def start(self, name: str, job: Callable[[], None]) -> BaseProcess:
        """A spawned job shares its tensors' memory, so give it copies of those that it changes."""
        child: BaseProcess = self._context.Process(  # type: ignore[attr-defined]
            target=_run, args=(job, self._logs / f"{name}.log", self._log_format), name=name
        )
        child.start()
        self._children.append(child)
        return child

    def require_healthy(self) -> None:
        """The run goes on without a client that was killed, but not after an error."""
        server, *clients = self._children
        failed = [child for child in clients if (child.exitcode or 0) > 0]
        for child in [server] if server.exitcode else failed:
            raise TrisaFedError(f"{child.name} failed; its log is {self._logs / child.name}.log")
        if clients and all(child.exitcode for child in clients):
            raise TrisaFedError("every client has been killed")

    def close(self) -> None:
        for child in self._children:
            child.terminate()
        for child in self._children:
            child.join(_GRACE_SECONDS)
            child.kill()
            child.join()


def _run(job: Callable[[], None], log: Path, log_format: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which stops us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    process.log_to(logging.FileHandler(log, encoding="utf-8"))
    process.log_as(log_format)
    torch.set_num_threads(1)  # the processes already outnumber the cores
    with process.without_tracebacks():
        job()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
