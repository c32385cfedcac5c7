"""The systems that can be measured, and the virtual environment of each peer."""

import subprocess
import sys
import venv
from dataclasses import dataclass
from pathlib import Path

VENVS = Path(__file__).parents[2] / ".venv-peers"


@dataclass(frozen=True)
class System:
    """A script in systems/, run as `SCRIPT server VARIANT` and as `SCRIPT NUMBER VARIANT`.

    The server creates the file `ready` in the work's folder. Child processes count with their
    parent.
    """

    script: str
    variant: str = "-"
    requirements: tuple[str, ...] = ()
    tolerance: float = 0.001  # the final model's largest error, as a share of how far it moved

    def python(self) -> Path:
        if not self.requirements:
            return Path(sys.executable)
        folder = VENVS / self.requirements[0].replace("==", "-")
        if not (folder / "installed").exists():
            venv.create(folder, with_pip=True, clear=True)
            subprocess.run(
                [folder / "bin/pip", "install", "--quiet", *self.requirements], check=True
            )
            (folder / "installed").touch()
        return folder / "bin/python"


SYSTEMS = {
    "trisafed": System("with_trisafed.py", "lossless"),
    "trisafed-default": System("with_trisafed.py", "default", tolerance=0.02),
    "flower": System("with_flower.py", requirements=("flwr==1.42.0",)),
    "bare-grpc": System("with_bare_grpc.py"),
}
