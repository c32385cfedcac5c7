"""The files in models/, as run.db lists them."""

import re
import secrets
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from trisafed.common.errors import TrisaFedError
from trisafed.common.model_file import Framework, check_model_file
from trisafed.server.integrity import Damaged, file_checksum
from trisafed.server.storage.database import Database
from trisafed.server.storage.snapshots import load_tree, save_checked_tree

CONSTANT = "constant.safetensors"
# Formats 1 and 2 renamed a replaced snapshot to kept-ROUND, and gave the best model no id.
_NAME = re.compile(r"(snapshot|kept|best)-(\d+)(-\w+)?\.safetensors")


def _parse(name: str) -> tuple[str, int]:
    found = _NAME.fullmatch(name)
    return (found[1], int(found[2])) if found else ("", -1)


def round_of(name: str) -> int:
    return _parse(name)[1]


@dataclass(frozen=True)
class ModelFiles:
    """A change gives a new list, which counts once it is stored."""

    folder: Path
    checksums: Mapping[str, int | None]  # by name. Formats 1 and 2 have none.
    snapshot: str

    @classmethod
    def read(cls, folder: Path, database: Database) -> Self:
        snapshot = (database.get("snapshot") or {}).get("file", "")
        if (checksums := database.get("files")) is not None or not snapshot:
            return cls(folder, checksums or {}, snapshot)
        # Formats 1 and 2 kept no list.
        found = {path.name: _parse(path.name) for path in folder.glob("*")}
        names = [
            n for n, (kind, at) in found.items() if kind != "best" and 0 <= at < round_of(snapshot)
        ]
        if best := database.get("best"):
            names.append(f"best-{best['round']}.safetensors")
        return cls(folder, dict.fromkeys([CONSTANT, snapshot, *names]), snapshot)

    def store(self, database: Database) -> None:
        database.set("files", self.checksums)

    @property
    def lacks_checksums(self) -> bool:
        return None in self.checksums.values()

    @property
    def kept(self) -> dict[int, str]:
        """The earlier snapshots, by round."""
        names = (name for name in self.checksums if _parse(name)[0] in ("snapshot", "kept"))
        return dict(sorted((round_of(name), name) for name in names if name != self.snapshot))

    @property
    def best(self) -> str:
        return next((name for name in self.checksums if _parse(name)[0] == "best"), "")

    def without(self, names: Collection[str]) -> Self:
        return self.only(self.checksums.keys() - names)

    def only(self, names: Collection[str | None]) -> Self:
        return replace(self, checksums={n: c for n, c in self.checksums.items() if n in names})

    def with_checksums(self) -> Self:
        checksums = {
            name: file_checksum(self.folder / name) if checksum is None else checksum
            for name, checksum in self.checksums.items()
        }
        return replace(self, checksums=checksums)

    def saving(self, name: str, tree: object, framework: Framework = "numpy") -> Self:
        checksum = save_checked_tree(self.folder / name, tree, framework)
        return replace(self, checksums={**self.checksums, name: checksum})

    def check(self, name: str) -> None:
        path, expected = self.folder / name, self.checksums[name]
        try:
            if expected is None:
                check_model_file(path)
            elif file_checksum(path) != expected:
                raise Damaged(path, "is damaged: it fails its checksum")
        except FileNotFoundError:
            raise Damaged(path, "is missing") from None
        except Damaged:
            raise
        except TrisaFedError as error:
            raise Damaged(path, "is damaged: it is not a whole safetensors file") from error

    def load(self, name: str, framework: Framework = "numpy") -> Any:
        self.check(name)
        return load_tree(self.folder / name, framework)

    def remove_unlisted(self) -> None:
        """Only for the list that is stored."""
        for path in self.folder.iterdir():
            is_ours = path.is_file() and (_NAME.fullmatch(path.name) or path.name[0] == ".")
            if is_ours and path.name not in self.checksums:
                with suppress(PermissionError):  # Windows, while someone reads it
                    path.unlink(missing_ok=True)


def new_name(kind: str, round_number: int) -> str:
    """No name comes twice, so no file is overwritten while a stored list names it."""
    return f"{kind}-{round_number}-{secrets.token_hex(4)}.safetensors"
