"""The two files that invites rest on. To make either anew would void every invite."""

from contextlib import closing
from pathlib import Path

from trisafed.server.integrity import Damaged
from trisafed.server.network.access import Access
from trisafed.server.network.certificates import SERVER_NAME, Authority
from trisafed.server.storage.checked import is_blank
from trisafed.server.storage.database import Database

_ADVICE = (
    "Every invite depends on it, so copy it back from a backup. If there is none, `trisafed"
    " recover` goes on without it, and all devices then need new invites"
)


def gives_invites(database: Database) -> bool:
    """Whether a server has ever listened with TLS on this folder."""
    if (recorded := database.get("invites")) is not None:
        return bool(recorded)
    # Formats 1 and 2 did not record it. A server writes `live` once it is listening.
    return bool(database.get("live") and not database.get("settings")["server"]["insecure"])


def check_entry(state: Path, is_expected: bool) -> None:
    """Changes neither file."""
    try:
        _check(state, is_expected)
    except Damaged as error:
        raise Damaged(error.path, error.fault, _ADVICE) from None


def _check(state: Path, is_expected: bool) -> None:
    access_path, authority_path, entrance = state / "access.db", state / "authority.pem", None
    if not is_blank(access_path):
        with closing(Access(state)) as access:
            entrance = access.check()
    if is_expected and not entrance:
        raise Damaged(access_path, "is empty" if access_path.exists() else "is missing")
    certificate = Authority(state).certificate if authority_path.exists() else None
    if entrance and entrance.server_name == SERVER_NAME and certificate != entrance.authority:
        other = "is not the authority that access.db puts into invites"
        raise Damaged(authority_path, other if certificate else "is missing")
