"""The one file that a device needs to join."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field, ValidationError

from trisafed.common.errors import TrisaFedError
from trisafed.common.files import write_private
from trisafed.common.settings import Address

_MAX_CHARACTERS = 2**20


class Entrance(BaseModel, frozen=True):
    """How to reach and recognise a server: the part that all of its invites share."""

    address: Address
    authority: str | None = None  # PEM. Without it, the public authorities are trusted.
    server_name: str | None = None  # Without it, the certificate must name the address's host.


class Invite(Entrance, frozen=True):
    format: Literal[1] = 1
    name: str
    secret: str = Field(repr=False, pattern=r"^[A-Za-z0-9_-]+$")
    fleet: bool = False

    def save(self, path: Path) -> None:
        write_private(path, self.model_dump_json(indent=2) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with path.open(encoding="utf-8-sig") as file:
                return cls.model_validate_json(file.read(_MAX_CHARACTERS))
        except ValidationError as error:
            first = error.errors()[0]  # not the whole error, which would quote the secret
            cause = ": ".join([*map(str, first["loc"]), first["msg"]])
            raise TrisaFedError(f"{path} is not a usable invite ({cause})") from None
        except (OSError, UnicodeError) as error:
            raise TrisaFedError(f"cannot read the invite {path}: {error}") from None
