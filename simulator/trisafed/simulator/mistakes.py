"""What is wrong with a scenario, in the words of its file."""

from collections.abc import Mapping
from typing import TypeVar, get_args

from pydantic import BaseModel, ValidationError

from trisafed.common.errors import TrisaFedError
from trisafed.common.plugins import suggestion
from trisafed.common.settings import Settings

M = TypeVar("M", bound=BaseModel)


def checked(model: type[M], values: Mapping[str, object]) -> M:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise TrisaFedError(_explain(error, _keys(model))) from None


def _explain(error: ValidationError, keys: list[str]) -> str:
    # A misspelt key is also a missing one, and the better thing to say.
    first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    message = first["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
    if not first["loc"]:
        return message
    key = ".".join(map(str, first["loc"][:2]))
    if first["type"] == "extra_forbidden":
        if key in Settings.model_fields:
            return f"'{key}' is a section of the settings; write it under [settings]"
        return f"unknown key '{key}'; {suggestion(key, keys)}"
    key = key if key in keys else str(first["loc"][0])
    if first["type"] == "missing" and len(first["loc"]) <= 2:
        return f"{key} is missing"
    return f"{key} cannot be {first['input']!r}: {message}"


def _keys(model: type[BaseModel]) -> list[str]:
    keys = ["extends", *model.model_fields]
    for name, field in model.model_fields.items():
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{key}" for key in kind.model_fields]
    return keys
