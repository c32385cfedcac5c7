"""TrisaFed through its public interface, with the journal on as it always is."""

import sys
from pathlib import Path

from workload import Work

from trisafed.common.configuration import load_settings

work = Work.from_environment()
folder = Path(work.folder)


def build():
    import torch

    return torch.nn.ParameterList(map(torch.from_numpy, work.initial()))


def server(secure):
    from trisafed.server.daemon import serve
    from trisafed.server.network.access import Access

    def invite_clients(_address):
        for number in range(work.clients if secure else 0):
            Access(folder / "state").invite(str(number), folder / f"{number}.invite")
        (folder / "ready").touch()

    work.announce("server")
    values = {
        "server.model": "with_trisafed:build",
        "server.listen": work.address,
        "server.state": folder / "state",
        "server.insecure": not secure,
        "stop.rounds": work.rounds,
        "schedule.min_clients": work.clients,
    }
    if secure:
        default = load_settings().wire
        values |= {"wire.upload": default.upload, "wire.download": default.download}
    serve(load_settings("fedavg", overrides=values), on_ready=invite_clients)


def client(number, secure):
    from trisafed.client import Client

    work.announce(number)
    model = build()
    arrays = [parameter.detach().numpy() for parameter in model]
    target = folder / f"{number}.invite" if secure else work.address
    for task in Client(target, model, insecure=not secure, name=str(number), state=folder):
        work.train(number, task.round, arrays)
        task.submit(examples=1)


if __name__ == "__main__":
    role, secure = sys.argv[1], sys.argv[2] == "default"
    server(secure) if role == "server" else client(int(role), secure)
