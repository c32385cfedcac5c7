"""Flower's deployment runtime: a SuperLink, a SuperNode for each client, and this file as the app.

State is in memory, apps install nothing, and there is no evaluation or logging. SuperExec looks for
tasks, and the ServerApp for replies, every 0.25 s in place of every 1 s and 3 s; each look is an
HTTP request, so more of them take CPU from the work. What cannot be set: an idle SuperNode sleeps
for 3 s, and each task starts a new ClientApp process. On loopback, the bytes include the hops
between an app and its own daemon.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from workload import Work

work = Work.from_environment()
server_app = ServerApp()
client_app = ClientApp()

POLL_SECONDS = 0.25
PROJECT = """
[project]
name = "exchange"
version = "1.0.0"
[tool.flwr.app]
publisher = "benchmark"
[tool.flwr.app.components]
serverapp = "exchange:server_app"
clientapp = "exchange:client_app"
"""


@server_app.main()
def run_rounds(grid, _context):
    strategy = FedAvg(
        fraction_evaluate=0, min_train_nodes=work.clients, min_available_nodes=work.clients
    )
    model = ArrayRecord({str(index): Array(array) for index, array in enumerate(work.initial())})
    for number in range(1, work.rounds + 1):
        sent = grid.push_messages(strategy.configure_train(number, model, ConfigRecord(), grid))
        awaited, replies = set(sent), []
        while awaited:
            time.sleep(POLL_SECONDS)
            replies += grid.pull_messages(awaited)
            awaited -= {reply.metadata.reply_to_message_id for reply in replies}
        model, _ = strategy.aggregate_train(number, replies)


@client_app.train()
def train(message, context):
    arrays = message.content["arrays"].to_numpy_ndarrays(keep_input=False)
    work.train(context.node_config["number"], message.content["config"]["server-round"], arrays)
    content = {"arrays": ArrayRecord(arrays), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(content), reply_to=message)


def submit(home):
    app = home / "app"
    app.mkdir(parents=True)
    shutil.copy(__file__, app / "exchange.py")
    (app / "pyproject.toml").write_text(PROJECT)
    (home / "config.toml").write_text(
        f'[superlink.own]\naddress = "{work.address}"\ninsecure = true\n'
    )
    subprocess.run(["flwr", "run", app, "own"], check=True)


def server():
    (Path(work.folder) / "ready").touch()
    flags = f"--host {work.host} --port {work.port} --disable-runtime-dependency-installation"
    os.execvp("flower-superlink", ["flower-superlink", "--insecure", *flags.split()])


def client(number, home):
    if number == work.clients - 1:  # not the client that is measured
        submit(home)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--superlink {work.address} --port {port} --node-config number={number}"
    os.execvp("flower-supernode", ["flower-supernode", "--insecure", *flags.split()])


if __name__ == "__main__":
    role = sys.argv[1]
    home = Path(work.folder) / f"flower-{role}"
    os.environ |= {
        "FLWR_HOME": str(home),
        "FLWR_LOG_LEVEL": "ERROR",
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": str(POLL_SECONDS),
    }
    server() if role == "server" else client(int(role), home)
