"""Public data sets, downloaded once and checked against their published checksums."""

import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pooch

from trisafed.common.data.arrays import Arrays, ArraySource, idx_source
from trisafed.common.data.base import Source, Split
from trisafed.common.errors import TrisaFedError


@dataclass(frozen=True)
class Download:
    """A CIFAR archive, or IDX files with the images before their labels."""

    name: str
    url: str
    checksums: Mapping[str, str]

    def open(self, split: Split) -> Source:
        prefix = "train" if split == "train" else "t10k"
        if idx := [file for file in self.checksums if file.startswith(prefix)]:
            return idx_source(*map(self._fetch, idx))
        (archive,) = map(self._fetch, self.checksums)
        return ArraySource(self.name, [archive], lambda: _read_cifar(archive, split))

    def _fetch(self, file: str) -> Path:
        cache = pooch.create(
            pooch.os_cache("trisafed"),
            self.url,
            registry={f"{self.name}/{file}": self.checksums[file]},
            urls={f"{self.name}/{file}": self.url + file},
        )
        try:
            return Path(cache.fetch(f"{self.name}/{file}"))
        except (OSError, ValueError) as error:
            raise TrisaFedError(
                f"cannot download {self.url}{file}: {error}. "
                f"Without a network, put the file in {cache.abspath / self.name}"
            ) from error


def _read_cifar(path: Path, split: Split) -> Arrays:
    wanted = "data_batch" if split == "train" else "test_batch"
    with tarfile.open(path) as archive:
        batches = (archive.extractfile(member) for member in archive if wanted in member.name)
        data = b"".join(batch.read() for batch in batches if batch)
    records = np.frombuffer(data, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
    return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0]


_IDX_FILES = [
    f"{part}-{kind}-ubyte.gz"
    for part in ("train", "t10k")
    for kind in ("images-idx3", "labels-idx1")
]
_FASHION_MNIST = [
    "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "md5:25c81989df183df01b3e8a0aad5dffbe",
    "md5:bef4ecab320f06d8554ea6380940ec79",
    "md5:bb300cfdad3c16e7a12a480ee83cd310",
]
_MNIST = [
    "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
]
_CIFAR10 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"

DOWNLOADS = {
    download.name: download
    for download in (
        Download(
            "fashion-mnist",
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            dict(zip(_IDX_FILES, _FASHION_MNIST, strict=True)),
        ),
        Download(
            "mnist",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
            dict(zip(_IDX_FILES, _MNIST, strict=True)),
        ),
        Download(
            "cifar10", "https://www.cs.toronto.edu/~kriz/", {"cifar-10-binary.tar.gz": _CIFAR10}
        ),
    )
}
