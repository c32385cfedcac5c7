"""Checksums of what is stored, and the error for what fails them."""

from pathlib import Path

from xxhash import xxh3_64

from trisafed.common.errors import TrisaFedError

_READ_BYTES = 2**22
_ADVICE = "`trisafed verify` on the state folder says what is lost, and how to go on"


class Damaged(TrisaFedError):
    """A file of a state folder is missing, or is not what was written."""

    def __init__(self, path: Path, fault: str, advice: str = _ADVICE) -> None:
        super().__init__(path, fault, advice)
        self.path, self.fault, self.advice = path, fault, advice

    def __str__(self) -> str:
        return f"{self.path} {self.fault}. {self.advice}"


def checksum(data: bytes | memoryview) -> int:
    digest = xxh3_64()
    digest.update(data)  # which lets go of the GIL, as the one-shot functions of xxhash 3 do not
    return digest.intdigest()


def file_checksum(path: Path) -> int:
    digest, buffer = xxh3_64(), memoryview(bytearray(min(_READ_BYTES, path.stat().st_size)))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return digest.intdigest()
