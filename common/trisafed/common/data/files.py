"""Finding data files, and noticing cheaply that they changed."""

import os
import time
from collections.abc import Collection
from pathlib import Path

from trisafed.common.data.base import Split

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".avif", ".heic"),
)
PART_NAMES = {
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation"),
}
CLOCK_TICK_SECONDS = 2  # the coarsest that file systems keep

Stamp = tuple[int, int]


def stamp(path: str | Path) -> Stamp | None:
    """Changes whenever the file does. None if it is gone."""
    try:
        status = os.stat(path)  # noqa: PTH116 (making a Path costs more than the call)
    except FileNotFoundError:
        return None
    return status.st_mtime_ns, status.st_size


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX", "@eaDir"))


def _choose_part(folder: Path, split: Split) -> Path:
    """The subfolder or table that holds this split, or the folder itself if it has no parts."""
    entries = {
        entry.stem.lower(): entry
        for entry in (sorted(folder.iterdir()) if folder.is_dir() else [])
        if not is_hidden(entry.name) and (entry.suffix.lower() in TABLE_SUFFIXES or entry.is_dir())
    }
    train, test = ([entries[n] for n in names if n in entries] for names in PART_NAMES.values())
    if train and test:
        return train[0] if split == "train" else test[0]
    # Beside "bus" and "car", a folder named "train" is a class.
    return (train + test)[0] if len(entries) == len(train + test) == 1 else folder


class Listing:
    """The files under a folder. While they stay the same, a look costs one stat per folder."""

    def __init__(self, root: Path, suffixes: Collection[str], split: Split | None = None) -> None:
        self.part = self._root = root
        self._split = split
        self._suffixes = tuple(suffixes)
        self._folders: dict[str, Stamp | None] = {}
        self._trusted = False
        self._files: list[str] = []

    def files(self) -> list[str]:
        """Sorted paths: the same list object, unless the folders had to be read again."""
        if not self._trusted or any(stamp(path) != seen for path, seen in self._folders.items()):
            self._scan()
        return self._files

    def _scan(self) -> None:
        settled = (time.time() - CLOCK_TICK_SECONDS) * 1e9
        self._folders = {str(self._root): stamp(self._root)}
        self.part = _choose_part(self._root, self._split) if self._split else self._root
        self._folders[str(self.part)] = stamp(self.part)
        files = [str(self.part)] if self.part.is_file() else []
        visited = set()
        for folder, subfolders, names in os.walk(self.part, followlinks=True):
            visited.add(os.path.realpath(folder))
            paths = {name: f"{folder}{os.sep}{name}" for name in subfolders if not is_hidden(name)}
            subfolders[:] = [
                n for n, path in paths.items() if os.path.realpath(path) not in visited
            ]
            self._folders |= {paths[name]: stamp(paths[name]) for name in subfolders}
            wanted = (name for name in names if name.lower().endswith(self._suffixes))
            files += (f"{folder}{os.sep}{name}" for name in wanted if not is_hidden(name))
        # A file added within the same tick of the clock leaves its folder's stamp as it was.
        recent = range(int(settled), int(settled + 2e9 * CLOCK_TICK_SECONDS))
        self._trusted = not any(seen and seen[0] in recent for seen in self._folders.values())
        self._files = sorted(files)
