"""Real servers and clients, each a process of its own, on loopback.

They are forked from one process that has torch loaded, so each starts in milliseconds.
"""

import ctypes
import itertools
import multiprocessing
import os
import re
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import cloudpickle
from safetensors.torch import load_file

from trisafed.cli.main import main
from trisafed.client import Client
from trisafed.server.export import export
from trisafed.server.observing.status import read_status
from trisafed.server.storage.database import Database

ROOT = Path(__file__).parents[1]
PATIENCE = 90

# `make platforms` asks for "spawn", as on macOS and Windows.
CONTEXT = multiprocessing.get_context(os.environ.get("LAB_START_METHOD", "forkserver"))
CONTEXT.set_forkserver_preload(["tests.harness", "trisafed.server.daemon", "trisafed.client.site"])


def wait_for(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain"
        time.sleep(0.02)
    return value


def bound_by_modes():
    """Takes away root's right to any file, for the rest of this process's life."""
    header, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc = ctypes.CDLL(None)
    libc.prctl(28, 4, 0, 0, 0)  # SECBIT_NO_SETUID_FIXUP, or `access` would give it back
    assert libc.capset(header, no_capabilities) == 0


def _child(job, stem, environment):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(stem.parent)
    for number, suffix in ((1, ".out"), (2, ".log")):
        os.dup2(os.open(stem.with_suffix(suffix), os.O_WRONLY), number)
    sys.stdout.reconfigure(line_buffering=True)
    stem.with_suffix(".result").write_bytes(cloudpickle.dumps(cloudpickle.loads(job)()))


class Process:
    def __init__(self, job, stem):
        self._stem = stem
        stem.with_suffix(".out").touch()
        stem.with_suffix(".log").touch()
        arguments = (cloudpickle.dumps(job), stem, dict(os.environ))
        self._process = CONTEXT.Process(target=_child, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @property
    def log(self):
        return self._stem.with_suffix(".log").read_text(encoding="utf-8")

    @property
    def out(self):
        return self._stem.with_suffix(".out").read_text(encoding="utf-8")

    @property
    def is_alive(self):
        return self._process.is_alive()

    def wait_for_log(self, pattern):
        wait_for(lambda: re.search(pattern, self.log) or not self.is_alive)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def wait(self, timeout=PATIENCE):
        """The exit code."""
        self._process.join(timeout)
        assert not self.is_alive, f"still running:\n{self.log}"
        return self._process.exitcode

    def result(self, timeout=PATIENCE):
        """What the job returned."""
        assert self.wait(timeout) == 0, self.log
        path = self._stem.with_suffix(".result")
        return cloudpickle.loads(path.read_bytes()) if path.exists() else None

    def error(self):
        """The one message of a command that failed."""
        assert self.wait() == 1, self.log
        assert "Traceback" not in self.log
        return self.log.rpartition("error: ")[2]

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()

    def freeze(self):
        self.signal(signal.SIGSTOP)


class Server(Process):
    """`trisafed server`, with what a test needs to join it and to look into it."""

    def __init__(self, lab, arguments, state, insecure):
        self._lab, self._arguments, self.state, self._insecure = lab, arguments, state, insecure
        super().__init__(_command(arguments), lab.stem("server"))
        lab.processes.append(self)

    @property
    def address(self):
        return self.wait_for_log(r"listening on (\S+)")[1]

    def restart(self, *more):
        """Kill it with -9 if it still runs, and start it again on the same port."""
        address = self.address
        self.kill()
        arguments = [*self._arguments, "--listen", address, *more]
        return Server(self._lab, arguments, self.state, self._insecure)

    def invite(self, name, *flags):
        path = self._lab.folder / f"{self.state.name}-{name}.invite"
        if not path.exists():
            assert self.address
            self._lab.run("invite", name, "--state", self.state, "--out", path, *flags).result()
        return path

    def access(self, name):
        """The keywords with which a Client joins."""
        if self._insecure:
            return {"server": self.address, "insecure": True, "name": name}
        return {"server": self.invite(name)}

    def client(self, name, build, work, **options):
        """A process that calls `work(task, model)` for each task. Its result is the final model."""
        access = self.access(name)

        def job():
            model = build()
            for task in Client(model=model, **access, **options):
                work(task, model)
            return model.state_dict()

        return self._lab.spawn(job, name)

    def status(self):
        return read_status(self.state)

    # A live server writes its table of clients only now and then, so both of these wait.

    def final_clients(self):
        assert self.wait() == 0, self.log
        return {client["name"]: client for client in self.status()["clients"]}

    def wait_for_client(self, name, **fields):
        """Its row, once that has these values."""
        wanted = (fields | {"name": name}).items()
        rows = wait_for(lambda: [c for c in self.status()["clients"] if wanted <= c.items()])
        return rows[0]

    def rounds(self):
        with closing(Database(self.state)) as database:
            return database.rounds()

    def exported(self, which="final"):
        path = self._lab.stem("model").with_suffix(".safetensors")
        export(self.state, path, which)
        return load_file(path)


def _command(arguments):
    def job():
        sys.argv = ["trisafed", *map(str, arguments)]
        main()

    return job


class Lab:
    def __init__(self, folder):
        self.folder, self.processes = folder, []
        self._numbers = itertools.count()

    def stem(self, name):
        return self.folder / f"{re.sub(r'[^a-z0-9]', '-', name)}-{next(self._numbers)}"

    def spawn(self, job, name="process"):
        self.processes.append(Process(job, self.stem(name)))
        return self.processes[-1]

    def run(self, *arguments):
        """A `trisafed` command."""
        return self.spawn(_command(arguments), arguments[0])

    def server(self, model, *flags, settings=None, state="state", insecure=True):
        """`model` is a function of an importable module, or a value for --model."""
        spec = f"{model.__module__}:{model.__name__}" if callable(model) else model
        state = self.folder / state
        arguments = ["server", "--model", spec, "--listen", "127.0.0.1:0", "--state", state, *flags]
        for key, value in (settings or {}).items():
            arguments += ["--set", f"{key}={value}"]
        return Server(self, arguments + ["--insecure"] * insecure, state, insecure)

    def close(self):
        for process in self.processes:
            process.kill()
            print(f"--- {process._stem.name}\n{process.log[-3000:]}")
