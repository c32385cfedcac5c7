"""A run is put together in a folder of its own, and takes its place only when it is whole."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trisafed.common.files import sync
from trisafed.server.storage.folder import Folder

# run.db is the first to leave and the last to come. With a mark and no run.db, no server starts.
_PARTS = ("run.db*", "access.db*", "authority.pem", "dashboard.token", "uploads", "models")


@contextmanager
def staging(parent: Path) -> Iterator[Folder]:
    folder = Folder(Path(tempfile.mkdtemp(dir=parent, prefix=".unfinished-")))
    try:
        folder.make()
        yield folder
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)


def sync_all(folder: Folder) -> None:
    for path in (*folder.path.rglob("*"), folder.path):
        sync(path)


def swap_in(staged: Folder, folder: Folder) -> Path | None:
    """Returns where the files that it replaces have gone, if there were any."""
    sync_all(staged)
    for empty in (path for path in (folder.models, folder.uploads) if not any(path.iterdir())):
        empty.rmdir()
    aside = None
    marks, parts = list(folder.path.glob("mark-*")), _parts(folder)
    (mark,) = staged.path.glob("mark-*")
    mark.replace(folder.path / mark.name)
    sync(folder.path)
    for path in (*parts, *marks):
        aside = aside or folder.new_place_aside()
        path.replace(aside / path.name)
    if aside:
        sync(aside)
    for path in reversed(_parts(staged)):
        sync(folder.path)
        path.replace(folder.path / path.name)
    sync(folder.path)
    return aside


def _parts(folder: Folder) -> list[Path]:
    return [path for pattern in _PARTS for path in sorted(folder.path.glob(pattern))]
