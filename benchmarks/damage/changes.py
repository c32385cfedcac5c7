"""The kinds of damage. Each changes one file of a folder, and returns the file's name."""

import os
import shutil

# Files are chosen by kind first, or the many uploads would take most of the blows.
_KINDS = (
    *["run.db", "run.db-wal", "models/snapshot-*", "uploads/*"] * 3,
    *["models/best-*", "models/constant*", "access.db", "authority.pem", "mark-*"],
    *["run.db-shm", "spares/*", "server.lock", "dashboard.token"],
)


def _choose(folder, random, fits=lambda path: True):
    while not (found := sorted(filter(fits, folder.glob(random.choice(_KINDS))))):
        pass
    return random.choice(found)


def _place(path, random):
    """Half of the time near the start, where the headers are."""
    size = path.stat().st_size
    return random.randrange(size) if random.random() < 0.5 else int(size ** random.random()) - 1


def flip_bit(folder, others, random):
    path = _choose(folder, random, lambda path: path.stat().st_size)
    data = bytearray(path.read_bytes())
    data[_place(path, random)] ^= 1 << random.randrange(8)
    path.write_bytes(data)
    return path.name


def truncate(folder, others, random):
    path = _choose(folder, random, lambda path: path.stat().st_size)
    os.truncate(path, _place(path, random))
    return path.name


def delete(folder, others, random):
    path = _choose(folder, random)
    path.unlink()
    return path.name


def take_from_another_moment(folder, others, random):
    """Under its own name, or in place of another file of its kind. It always changes something."""
    while True:
        other = random.choice(others)
        source = _choose(other, random)
        target = folder / source.relative_to(other)
        if target.parent != folder and random.random() < 0.75:
            kind = f"{source.name[:4]}*" if target.parent.name == "models" else "*"
            target = random.choice(sorted(target.parent.glob(kind)) or [target])
        if not target.exists() or target.read_bytes() != source.read_bytes():
            shutil.copyfile(source, target)
            return target.name


CHANGES = {
    "flipped bit": flip_bit,
    "truncation": truncate,
    "deletion": delete,
    "file from another moment": take_from_another_moment,
}
