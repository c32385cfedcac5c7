"""Starts the server and the devices, shows their progress, and sums up."""

import multiprocessing
import shlex
import tempfile
import time
from contextlib import closing
from copy import deepcopy
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.live import Live

from trisafed.cli.demo.display import Progress
from trisafed.cli.demo.fleet import plan_fleet, run_device
from trisafed.cli.demo.processes import Processes
from trisafed.common.data.examples import Examples
from trisafed.common.data.sources import load_train_and_test
from trisafed.common.errors import TrisaFedError
from trisafed.common.models import DemoCnn
from trisafed.common.settings import Data, Server, Settings, Stop
from trisafed.common.supervised import score
from trisafed.common.text import byte_count
from trisafed.server.daemon import serve
from trisafed.server.export import export
from trisafed.server.network.access import Access

_MUCH_DATA = 20_000
_LINE_SECONDS = 2


def run_demo(
    settings: Settings, clients: int, data: str, folder: Path | None, quiet_stdout: bool
) -> dict[str, Any]:
    torch.set_num_threads(1)  # a process that has used OpenMP's threads must not fork
    console = Console(stderr=quiet_stdout, highlight=False, markup=False)
    train, test = load_images(data)
    devices = plan_fleet(train.targets, clients)
    if settings.schedule.min_clients > clients:
        raise TrisaFedError(f"schedule.min_clients is more than the demo's {clients} clients")
    folder = _new_folder(folder)
    usual_seconds = 240 if len(train) > _MUCH_DATA else 30
    stop = Stop(seconds=usual_seconds) if settings.stop == Stop() else settings.stop
    settings = settings.model_copy(
        update={"server": Server(listen="127.0.0.1:0", state=folder), "stop": stop}
    )
    _, channels, height, width = train.inputs.shape
    model = DemoCnn(channels, height, width, int(max(train.targets.max(), test.targets.max())) + 1)
    console.print(f"Training on {len(train):,} images spread over {clients} client processes.")
    with closing(Processes(folder, settings.observe.log)) as processes:
        listening, tell = multiprocessing.Pipe(duplex=False)
        evaluate = partial(score, dataset=test)
        job = partial(
            serve, settings, deepcopy(model), evaluate, on_ready=tell.send, on_dashboard=tell.send
        )
        server = processes.start("server", job)

        def news() -> object:
            while not listening.poll(0.05):
                processes.require_healthy()
            return listening.recv()

        if settings.observe.dashboard:
            console.print(f"Dashboard: {news()}", soft_wrap=True)
        news()  # it is listening
        with closing(Access(folder)) as access:
            for device in devices:
                access.invite(device.name, folder / f"{device.name}.invite")
        growth_seconds = (stop.seconds or usual_seconds) / 3
        for device in devices:
            invite, memory = folder / f"{device.name}.invite", folder / "devices"
            processes.start(
                device.name,
                partial(run_device, device, train, deepcopy(model), invite, memory, growth_seconds),
            )
        progress = Progress(folder, devices)
        _watch(server, processes, progress, console)
    return _sum_up(progress, folder, console)


def load_images(data: str) -> tuple[Examples, Examples]:
    train, test, _ = load_train_and_test(data, None, Data())
    if not (isinstance(train, Examples) and train.are_classified_images):
        raise TrisaFedError(f"the demo needs images with classes, and '{data}' holds none")
    assert isinstance(test, Examples)
    return train, test


def _new_folder(folder: Path | None) -> Path:
    if folder is None:
        Path("trisafed-demo").mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir="trisafed-demo"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise TrisaFedError(f"{folder} is not empty; the demo needs a new folder")
    return folder


def _watch(server: BaseProcess, processes: Processes, progress: Progress, console: Console) -> None:
    with Live(console=console, auto_refresh=False) as live:
        while server.is_alive():
            server.join(0.25 if console.is_terminal else _LINE_SECONDS)
            processes.require_healthy()
            shown = len(progress.rounds)
            progress.refresh()
            if console.is_terminal:
                live.update(progress, refresh=True)
            elif len(progress.rounds) > shown:
                console.print(progress.line(), soft_wrap=True)
    processes.require_healthy()
    progress.refresh()


def _sum_up(progress: Progress, folder: Path, console: Console) -> dict[str, Any]:
    status, model = progress.status, folder.absolute() / "model.safetensors"
    if not status["metrics"]:
        raise TrisaFedError(f"the run ended before any round was scored; see {folder}/server.log")
    export(folder, model)
    curve = [(score["seconds"], score["metrics"]["accuracy"]) for score in progress.scores]
    passed = next((seconds for seconds, accuracy in curve if accuracy >= 0.8), None)
    console.print(
        f"\nTest accuracy {status['metrics']['accuracy']:.1%} after {status['round']} rounds and"
        f" {status['seconds']:.0f} s" + (f"; it passed 80% at {passed:.0f} s." if passed else "."),
        f"Clients sent {byte_count(status['bytes_up'])} and received"
        f" {byte_count(status['bytes_down'])}.",
        f"Model: {model}",
        f"Look back at the run with: trisafed dashboard {shlex.quote(str(folder))}",
        sep="\n",
        soft_wrap=True,
    )
    return {
        "accuracy": status["metrics"]["accuracy"],
        "rounds": status["round"],
        "seconds": status["seconds"],
        "bytes_up": status["bytes_up"],
        "bytes_down": status["bytes_down"],
        "model": str(model),
        "state": str(folder.absolute()),
        "curve": curve,
    }
