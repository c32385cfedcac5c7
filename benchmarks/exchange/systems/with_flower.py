"""Flower's direct API, with in-place aggregation and no evaluation rounds.

It has no polling, checkpoints or streaming to set, and imports no torch.
"""

import sys
from pathlib import Path

import flwr
from workload import Work

work = Work.from_environment()
LONGEST_MESSAGE = 2**31 - 1


class Adder(flwr.client.NumPyClient):
    def fit(self, parameters, config):
        work.train(int(sys.argv[1]), config["round"], parameters)
        return parameters, 1, {}


if sys.argv[1] == "server":
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=work.clients,
        min_available_clients=work.clients,
        initial_parameters=flwr.common.ndarrays_to_parameters(list(work.initial())),
        on_fit_config_fn=lambda number: {"round": number},
        inplace=True,
    )
    (Path(work.folder) / "ready").touch()
    flwr.server.start_server(
        server_address=work.address,
        config=flwr.server.ServerConfig(num_rounds=work.rounds),
        strategy=strategy,
        grpc_max_message_length=LONGEST_MESSAGE,
    )
else:
    flwr.client.start_client(
        server_address=work.address,
        client=Adder().to_client(),
        grpc_max_message_length=LONGEST_MESSAGE,
        insecure=True,
    )
