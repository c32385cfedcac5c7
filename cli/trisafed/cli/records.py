"""What commands read back from a server's access records."""

from pathlib import Path

from trisafed.common.errors import TrisaFedError, Unauthorized
from trisafed.common.invite import Invite
from trisafed.server.network.access import Access, Entrance, _hash


class Records(Access):
    def entrance(self) -> Entrance:
        for record in self._column("SELECT record FROM entrance"):
            return Entrance.model_validate_json(record)
        raise TrisaFedError("the server has not finished starting; try again")

    def confirm(self, name: str, path: Path, devices: int | None) -> Invite:
        """The invite in `path`, if it is live and is the one that these arguments would make."""
        invite = Invite.load(path)
        try:
            found, seats = self._look_up(_hash(invite.secret))
        except Unauthorized as error:
            raise TrisaFedError(f"{path} exists, but {error}; remove it to make another") from None
        if (found, seats) != (name, devices):
            size = f"--devices {seats}" if seats else "no --devices"
            raise TrisaFedError(f"{path} exists, but was made for '{found}' with {size}")
        return invite
