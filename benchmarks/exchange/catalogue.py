"""The systems that can be measured, and the virtual environment of each peer."""

import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

VENVS = Path(__file__).parents[2] / ".venv-peers"
TORCH = "torch==2.13.0"


@dataclass(frozen=True)
class Peer:
    """A package in a virtual environment of its own."""

    package: str
    beside: str = ""
    declared_dependencies: bool = True

    def python(self) -> Path:
        folder = VENVS / self.package.replace("==", "-")
        marker = folder / "installed"
        if not marker.exists() or marker.read_text() != repr(self):
            print(f"installing {self.package} in {folder}", file=sys.stderr)
            venv.create(folder, with_pip=True)
            pip = [folder / "bin/python", "-m", "pip", "install", "--quiet"]
            if self.beside:
                subprocess.run([*pip, *self.beside.split()], check=True)
            flags = [] if self.declared_dependencies else ["--no-deps"]
            subprocess.run([*pip, *flags, self.package], check=True)
            marker.write_text(repr(self))
        return folder / "bin/python"


FLOWER = Peer("flwr==1.42.0")
NVFLARE = Peer("nvflare==2.9.0", TORCH)
# What its gRPC server and client import. It also declares Ray, Globus Compute and torchvision.
APPFL = Peer(
    "appfl==1.12.0",
    f"{TORCH} blosc boto3 colorama globus-sdk grpcio matplotlib omegaconf opacus pandas protobuf"
    " proxystore pyjwt scikit-learn seaborn wandb zstd",
    declared_dependencies=False,
)


@dataclass(frozen=True)
class System:
    """A script in systems/, run as `SCRIPT server VARIANT` and as `SCRIPT NUMBER VARIANT`.

    The server creates the file `ready` in the work's folder. Child processes count with their
    parent, unless the server starts the clients: then each process announces its role.
    """

    script: str
    variant: str = "-"
    peer: Peer | None = None
    tolerance: float = 0.001  # the final model's largest error, as a share of how far it moved
    starts_clients: bool = False
    exits: bool = False  # if not, it is stopped once every client has begun the last round

    def python(self) -> Path:
        return self.peer.python() if self.peer else Path(sys.executable)


SYSTEMS = {
    "trisafed": System("with_trisafed.py", "lossless", exits=True),
    "trisafed-default": System("with_trisafed.py", "default", tolerance=0.02, exits=True),
    "flower": System("with_flower.py", peer=FLOWER),
    "flower-superlink": System("with_flower_superlink.py", peer=FLOWER),
    "nvflare": System("with_nvflare.py", "inline", NVFLARE, starts_clients=True),
    "nvflare-streamed": System("with_nvflare.py", "streamed", NVFLARE, starts_clients=True),
    "nvflare-offload": System("with_nvflare.py", "offload", NVFLARE, starts_clients=True),
    "appfl": System("with_appfl.py", "whole", APPFL),
    "appfl-chunked": System("with_appfl.py", "chunked", APPFL),
    "bare-grpc": System("with_bare_grpc.py"),
}
