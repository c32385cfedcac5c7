"""APPFL's gRPC server and client, with SyncScheduler and FedAvgAggregator.

There is no polling, validation or checkpoint, the server keeps no second copy in a torch module,
and clients use the communicator without a ClientAgent. `optimize_memory` is on and messages are
1 MiB, which took less CPU and memory than turning it off or than 4 and 16 MiB. It collects garbage
many times a transfer, so the imported objects are frozen out of the collector's way. The variants:

whole    the model is one transfer
chunked  the model is aggregated 10 MiB at a time, with a round trip for each
"""

import gc
import sys
import types
from pathlib import Path

import torch
from omegaconf import OmegaConf
from workload import Work

# Only its reports on image quality use piq, which needs torchvision.
sys.modules["piq"] = types.ModuleType("piq")

from appfl.agent import ServerAgent  # noqa: E402
from appfl.comm.grpc import GRPCClientCommunicator, GRPCServerCommunicator, serve  # noqa: E402

work = Work.from_environment()
role, variant = sys.argv[1:3]
TRANSFER = {
    "optimize_memory": True,
    "max_message_size": 2**20,
    "use_model_chunking": variant == "chunked",
    "model_chunk_size": 10 * 2**20,
}


def server():
    settings = {
        "num_clients": work.clients,
        "num_global_epochs": work.rounds,
        "scheduler": "SyncScheduler",
        "scheduler_kwargs": {"same_init_model": True},
        "aggregator": "FedAvgAggregator",
    }
    agent = ServerAgent(OmegaConf.create({"server_configs": settings, "client_configs": {}}))
    # A tensor must not be named like a client, or that client is sent that tensor alone.
    agent.aggregator.global_state = {
        f"t{index}": torch.from_numpy(array) for index, array in enumerate(work.initial())
    }
    servicer = GRPCServerCommunicator(agent, logger=agent.logger, **TRANSFER)
    (Path(work.folder) / "ready").touch()
    serve(servicer, server_uri=work.address, **TRANSFER)


def client(number):
    link = GRPCClientCommunicator(number, server_uri=work.address, **TRANSFER)
    model = link.get_global_model(init_model=True)
    for round_number in range(1, work.rounds + 1):
        model = model[0] if isinstance(model, tuple) else model
        work.train(
            number, round_number, [model[f"t{index}"].numpy() for index in range(len(model))]
        )
        model = link.update_global_model(model)


gc.freeze()
server() if role == "server" else client(int(role))
