"""Reading a TOML file, within limits that keep the parser's time and memory small."""

import re
import tomllib
from pathlib import Path
from typing import Any

from trisafed.common.errors import TrisaFedError

_MAX_CHARACTERS = 2**20
_MAX_DEPTH = 16
# tomllib's memory grows with the square of the number of parts in a dotted key.
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{_MAX_DEPTH}}}")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise ValueError("it is over the limit of 1 MiB")
        if _LONG_KEY.search(text) or _depth(values := tomllib.loads(text)) > _MAX_DEPTH:
            raise RecursionError
    except RecursionError:
        raise TrisaFedError(f"{path} is nested over {_MAX_DEPTH} levels deep") from None
    except (OSError, ValueError) as error:
        raise TrisaFedError(f"cannot read the settings in {path}: {error}") from error
    return values


def _depth(value: object) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0
