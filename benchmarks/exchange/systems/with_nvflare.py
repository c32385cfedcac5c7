"""NVFlare's FedAvg, which sums each result as it arrives, in its simulator: a process a client.

The simulator talks plain TCP and has no parent processes for the sites. Only the process that runs
the workflow counts as the server. There are no checkpoints, model selection or logs, and clients
are plain Executors, since the Client API polls every 0.5 s. Every other poll is cut from 0.2–2 s
to 5–20 ms, two of them by way of private names. The variants:

inline    numpy arrays inside the task's message, which spares the download's round trips
streamed  numpy arrays in 2 MiB downloads, with two malloc arenas and a trim after each round
offload   the same with torch tensors, which the server keeps on disk until it sums them
"""

import os
import sys
from pathlib import Path

import numpy as np
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.utils.fl_model_utils import FLModelUtils
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.fuel.utils import fobs
from workload import Work

work = Work.from_environment()
variant = os.environ.setdefault("EXCHANGE_VARIANT", sys.argv[-1])  # for the processes it starts
offload = variant == "offload"
if offload:
    import torch
    from nvflare.app_opt.pt.decomposers import TensorDecomposer


def begin(role):
    work.announce(role)
    if offload:
        fobs.register(TensorDecomposer)


class Rounds(FedAvg):
    def load_model(self):
        begin("server")
        # The setting `task_check_period` does not reach the thread that closes tasks.
        self.communicator._task_check_period = self._task_check_period
        arrays = map(torch.from_numpy, work.initial()) if offload else work.initial()
        return FLModel(params={str(index): array for index, array in enumerate(arrays)})

    def save_model(self, model):
        pass


class Adder(Executor):
    def handle_event(self, event_type, fl_ctx):
        if event_type == "_start_run":
            self._number = int(fl_ctx.get_identity_name().removeprefix("site-")) - 1
            begin(self._number)
            sys.modules["__main__"].FETCH_TASK_RUN_RETRY = 1  # or it sleeps 0.5 s between tries

    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        model = FLModelUtils.from_shareable(shareable)
        params = {
            key: value if offload else np.require(value, requirements="W")
            for key, value in model.params.items()
        }
        arrays = [np.asarray(params[str(index)]) for index in range(len(params))]
        work.train(self._number, model.current_round + 1, arrays)
        return FLModelUtils.to_shareable(FLModel(params=params))


def simulate():
    from nvflare.job_config.api import FedJob
    from with_nvflare import Adder, Rounds  # a job names its classes by their module

    lean = variant != "inline"
    os.environ |= {"MALLOC_ARENA_MAX": "2"} if lean else {"NVFLARE_NP_DOWNLOAD_CHUNK_SIZE": "0"}
    job = FedJob("exchange", min_clients=work.clients)
    rounds = Rounds(
        num_clients=work.clients,
        num_rounds=work.rounds,
        persistor_id="",
        task_check_period=0.005,
        enable_tensor_disk_offload=offload,
        memory_gc_rounds=int(lean),
    )
    job.to_server(rounds)
    job.to_server({"server": {"task_request_interval": 0.02}})
    job.to_clients(Adder(), tasks=["train"])
    workspace = str(Path(work.folder) / "workspace")
    job.simulator_run(workspace, n_clients=work.clients, threads=work.clients, log_config="ERROR")


if __name__ == "__main__":
    simulate()
