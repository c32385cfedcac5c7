"""Flower's simulation, through its current API or its older one. It runs in Flower's own venv.

Each core has an actor, which keeps its model and maps the data from disk. No round is scored.
"""

import json
import sys
from functools import cache

import flwr
import numpy as np
import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp
from torch import nn


class Cnn(nn.Module):
    """The same as trisafed.common.models.DemoCnn, which this venv lacks."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(1568, 64), nn.ReLU(), nn.Linear(64, 10)),
        ).to(memory_format=torch.channels_last)

    def load(self, arrays):
        for parameter, array in zip(self.parameters(), arrays, strict=True):
            parameter.data.copy_(torch.from_numpy(array))

    def arrays(self):
        return [parameter.detach().numpy().copy() for parameter in self.parameters()]


@cache
def worker(folder):
    torch.set_num_threads(1)
    return Cnn(), np.load(f"{folder}/x.npy", mmap_mode="r"), np.load(f"{folder}/y.npy")


class Device(NumPyClient):
    def __init__(self, number, work):
        self.number, self.work = number, work

    def fit(self, parameters, config):
        model, x, y = worker(self.work["folder"])
        own = np.random.default_rng(self.number).choice(len(y), self.work["examples"], False)
        inputs, targets = torch.from_numpy(x[own]), torch.from_numpy(y[own])
        model.load(parameters)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for batch in torch.randperm(len(own)).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model.layers(inputs[batch] / 255), targets[batch]
            ).backward()
            optimizer.step()
        return model.arrays(), len(own), {}


def main(api, work):
    class Scored(FedAvg):
        def evaluate(self, server_round, parameters):
            if server_round == work["rounds"]:
                model = Cnn()
                model.load(parameters_to_ndarrays(parameters))
                x, y = (torch.from_numpy(np.load(f"{work['folder']}/test_{n}.npy")) for n in "xy")
                accuracy = (model.layers(x / 255).argmax(1) == y).float().mean().item()
                print(json.dumps({"accuracy": accuracy}), flush=True)

    def device(context):
        return Device(int(context.node_config["partition-id"]), work).to_client()

    strategy = Scored(
        fraction_fit=work["slots"] / work["devices"],
        min_fit_clients=work["slots"],
        min_available_clients=work["devices"],
        fraction_evaluate=0,
        initial_parameters=ndarrays_to_parameters(Cnn().arrays()),
    )
    config, resources = ServerConfig(work["rounds"]), {"num_cpus": 1, "num_gpus": 0}
    ray = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    if api == "start_simulation":
        flwr.simulation.start_simulation(
            client_fn=device,
            num_clients=work["devices"],
            config=config,
            strategy=strategy,
            client_resources=resources,
            ray_init_args=ray,
        )
    else:
        server = ServerApp(
            server_fn=lambda _: ServerAppComponents(config=config, strategy=strategy)
        )
        backend = {"client_resources": resources, "init_args": ray}
        flwr.simulation.run_simulation(server, ClientApp(device), work["devices"], "ray", backend)


if __name__ == "__main__":
    import with_flower  # by its name, so that actors import it once in place of unpickling it anew

    with_flower.main(sys.argv[1], json.loads(sys.argv[2]))
