"""Time the loading of generated CSV files and image folders, each at three sizes.

python benchmarks/loading.py [--rows 1000000] [--images 50000]
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from PIL import Image

from trisafed.common.data.files import CLOCK_TICK_SECONDS
from trisafed.common.data.schema import agree
from trisafed.common.data.sources import open_source


def write_table(folder: Path, rows: int) -> None:
    """Eight numbers, a date, a category, a yes/no column and the label."""
    random = np.random.default_rng(0)
    columns = {f"x{i}": random.normal(100, 20, rows).round(2) for i in range(8)} | {
        "day": random.integers(18_000, 20_000, rows).astype("datetime64[D]"),
        "region": random.choice(["north", "south", "east", "west"], rows),
        "member": random.choice(["yes", "no"], rows),
        "label": random.choice(["low", "medium", "high"], rows),
    }
    pyarrow.csv.write_csv(pa.table(columns), folder / "table.csv")


def write_images(folder: Path, images: int) -> None:
    """Colour PNG files of 32×32 pixels, in ten classes."""
    random = np.random.default_rng(0)
    for index in range(images):
        path = folder / f"class-{index % 10}" / f"{index}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(path)


def measure(write: Callable[[Path, int], None], size: int) -> tuple[float, float]:
    """Seconds to describe and load the data, and seconds to find it unchanged."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), size)
        time.sleep(CLOCK_TICK_SECONDS)  # a folder that has just changed is listed at every look
        start = time.perf_counter()
        source = open_source(folder, label="label")
        summary = source.summary()
        assert summary is not None
        schema = agree({"site": summary})
        examples = source.load(schema)
        loaded = time.perf_counter()
        assert source.load(schema) is examples
        return loaded - start, time.perf_counter() - loaded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--images", type=int, default=50_000)
    options = parser.parse_args()
    print("| data | examples | load (s) | per example (µs) | unchanged (ms) |")
    print("|---|---|---|---|---|")
    for name, write, most in (
        ("CSV", write_table, options.rows),
        ("images", write_images, options.images),
    ):
        measure(write, 50)  # so that imports are not timed
        for size in (most // 4, most // 2, most):
            load, look = measure(write, size)
            print(
                f"| {name} | {size:,} | {load:.2f} | {load / size * 1e6:.1f} | {look * 1e3:.2f} |"
            )


if __name__ == "__main__":
    main()
