"""What sites tell each other about their data, and the meaning that they agree on.

Everything here crosses the network, so every size is bounded and every number finite.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median_high, pstdev
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from trisafed.common.errors import TrisaFedError

MAX_COLUMNS = 4096
MAX_CLASSES = 1000
MAX_CATEGORIES = 50
MAX_NAME = 200
MAX_SIDE = 64
MAX_NUMBER = 1e30
FEW_CLASSES = 20
SPARE_SLOTS = 16  # categories that no site has shared are hashed into these
DASHES = ["-", "--", "–", "—", "."]
FLAGS = {"yes": "yes", "y": "yes", "true": "yes", "no": "no", "n": "no", "false": "no"}

Name = Annotated[str, Field(max_length=MAX_NAME, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Kind = Literal["unknown", "flag", "number", "date", "category", "text"]
Task = Literal["auto", "classification", "regression"]


class NotEnoughData(TrisaFedError):
    """The sites cannot agree yet, but more rows or more sites would let them."""


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Column(_Message):
    """A column of a table. Its kind is "unknown" until some site has a value in it."""

    name: Name = ""
    kind: Kind = "unknown"
    centre: float = Field(default=0.0, ge=-MAX_NUMBER, le=MAX_NUMBER)
    scale: float = Field(default=0.0, ge=0, le=MAX_NUMBER)  # 0: too few rows to tell
    rough: bool = False  # the scale is only an order of magnitude
    categories: list[Name] = Field(default=[], max_length=MAX_CATEGORIES)

    @property
    def width(self) -> int:
        """How many of the model's inputs the column fills."""
        slots = {"category": len(self.categories) + SPARE_SLOTS, "unknown": 1 + SPARE_SLOTS}
        return slots.get(self.kind, 1)


class _Description(_Message):
    kind: Literal["table", "images", "arrays"]
    classes: list[Name] = Field(default=[], max_length=MAX_CLASSES)
    columns: list[Column] = Field(default=[], max_length=MAX_COLUMNS)
    target: Column = Column()
    channels: int = Field(default=0, ge=0, le=4)
    height: int = Field(default=0, ge=0, le=MAX_SIDE)
    width: int = Field(default=0, ge=0, le=MAX_SIDE)
    # The values of a pixel that become inputs of 0 and 1, unless it is a byte in an image file.
    black: float = Field(default=0.0, ge=-MAX_NUMBER, le=MAX_NUMBER)
    white: float = Field(default=0.0, ge=-MAX_NUMBER, le=MAX_NUMBER)

    @property
    def has_range(self) -> bool:
        return self.black < self.white

    @model_validator(mode="after")
    def _check_image_shape(self) -> Self:
        is_drawable = self.channels in (1, 3) and self.height and self.width
        if self.kind == "images" and self.channels and not is_drawable:
            raise ValueError("images have 1 or 3 channels, a height and a width")
        return self


class SiteSummary(_Description):
    """What one site shares. It holds no row and no count."""

    @property
    def is_empty(self) -> bool:
        return self.target.kind == "unknown"


class Schema(_Description):
    """What every input and output of the model means, at every site."""

    task: Literal["classification", "regression"] = "classification"

    @property
    def inputs(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def outputs(self) -> int:
        return len(self.classes) if self.task == "classification" else 1


def tidy(text: str) -> str:
    """The text without invisible characters or spare spaces."""
    return " ".join(filter(None, ("".join(filter(str.isprintable, w)) for w in text.split())))


def _fold(text: str) -> str:
    return tidy(unicodedata.normalize("NFKC", text).casefold())


def column_key(name: str) -> str:
    """The same for "Blood Pressure" and "blood_pressure"."""
    return _fold(name.replace("_", " "))


def value_key(value: str) -> str:
    """The same for "Cat" and "cat", for "TRUE" and "yes", and for "03" and "3.0"."""
    key = _fold(value).removesuffix(".")
    whole = re.fullmatch(r"([+-]?[0-9]{1,18})(?:[.,]0{1,2})?", key)
    return str(int(whole[1])) if whole else FLAGS.get(key, key)


def merge_kinds(column: str, kinds: Mapping[str, Kind]) -> Kind:
    """The kind that suits every holder (a site or a file) of a column."""
    holders = {kind: holder for holder, kind in sorted(kinds.items(), reverse=True)}
    firm: list[Kind] = [k for k in ("number", "date", "category", "text") if k in holders]
    if len(firm) > 1 and firm[0] != "category":
        raise TrisaFedError(
            f"column '{column}' holds {firm[0]} values at '{holders[firm[0]]}', "
            f"but {firm[1]} values at '{holders[firm[1]]}'"
        )
    return firm[0] if firm else "flag" if "flag" in holders else "unknown"


def agree(
    summaries: Mapping[str, SiteSummary], classes: Sequence[str] = (), task: Task = "auto"
) -> Schema:
    """The schema that suits every site, whatever their order. `classes` declares more classes."""
    sites = dict(sorted(summaries.items()))
    if not sites:
        raise NotEnoughData("no site has described its data yet")
    first, kind = next((name, site.kind) for name, site in sites.items())
    for name, site in sites.items():
        if site.kind != kind:
            raise TrisaFedError(f"the data is {kind} at '{first}', but {site.kind} at '{name}'")
    try:
        columns = _agree_on_columns(sites)  # first, since a conflict outranks a lack of labels
        fields = _agree_on_labels(sites, classes, task) | _agree_on_images(kind, sites.values())
        fields |= _agree_on_range(kind, sites)
        schema = Schema(kind=kind, columns=columns, **fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise TrisaFedError(f"the agreed {problem['loc'][0]}: {problem['msg']}") from error
    if kind == "table" and not schema.columns:
        raise NotEnoughData("no site has a usable column beside the label")
    return schema


def _agree_on_images(kind: str, sites: Iterable[SiteSummary]) -> dict[str, int]:
    sizes = [(site.channels, site.height, site.width) for site in sites if site.channels]
    if not sizes and kind != "images":
        return {}
    channels, heights, widths = zip(*(sizes or [(3, 32, 32)]), strict=True)
    return {"channels": max(channels), "height": median_high(heights), "width": median_high(widths)}


def _agree_on_range(kind: str, sites: Mapping[str, SiteSummary]) -> dict[str, float]:
    """One range that covers every site's pixels, so that a value means the same everywhere."""
    ranged = {name: site for name, site in sites.items() if site.has_range}
    if not ranged:
        return {"white": 2**16} if kind == "images" else {}
    dimmest, brightest = (pick(ranged, key=lambda name: ranged[name].white) for pick in (min, max))
    if kind == "arrays" and ranged[dimmest].white != ranged[brightest].white:
        raise TrisaFedError(
            f"the images are bytes at '{brightest}', which are divided by 255, but wider integers"
            f" at '{dimmest}', which are not; give them one dtype"
        )
    return {"black": min(site.black for site in ranged.values()), "white": ranged[brightest].white}


def _agree_on_columns(sites: Mapping[str, SiteSummary]) -> list[Column]:
    holders: dict[str, dict[str, Column]] = {}
    for name, site in sites.items():
        for column in site.columns:
            holders.setdefault(column_key(column.name), {})[name] = column
    agreed = []
    for held in holders.values():
        column = _merge_columns(held)
        if column.kind == "text":
            continue
        for name, site in sites.items():
            if not site.columns or name in held:
                continue
            other = min(held)
            if column_key(site.target.name) == column_key(column.name):
                raise TrisaFedError(
                    f"'{name}' predicts '{site.target.name}', but '{other}' predicts "
                    f"'{sites[other].target.name}'; give every site the same --label"
                )
            raise TrisaFedError(
                f"'{name}' lacks the column '{column.name}' of '{other}'; add it at '{name}', "
                f"where it may be empty, or remove it at '{other}'"
            )
        agreed.append(column)
    return agreed


def _merge_columns(held: Mapping[str, Column]) -> Column:
    name = held[min(held)].name
    kind = merge_kinds(name, {site: column.kind for site, column in held.items()})
    if kind == "flag":
        return Column(name=name, kind=kind, centre=0.5, scale=0.5)
    if kind == "category":
        votes = Counter(value for column in held.values() for value in column.categories)
        if not votes and any(column.kind == "text" for column in held.values()):
            return Column(name=name, kind="text")  # the small sites could not tell; a large one can
        common = sorted(votes, key=lambda value: (-votes[value], value))[:MAX_CATEGORIES]
        return Column(name=name, kind=kind, categories=sorted(common))
    if fine := [column for column in held.values() if column.scale and not column.rough]:
        centres = [column.centre for column in fine]
        within = math.sqrt(fmean(column.scale**2 for column in fine))
        scale = min(math.hypot(within, pstdev(centres)), MAX_NUMBER)
        return Column(name=name, kind=kind, centre=fmean(centres), scale=scale)
    if kind == "date":
        return Column(name=name, kind=kind, centre=50 * 365, scale=10 * 365, rough=True)
    return Column(name=name, kind=kind, scale=max(c.scale for c in held.values()), rough=True)


def _agree_on_labels(
    sites: Mapping[str, SiteSummary], declared: Sequence[str], task: Task
) -> dict[str, Any]:
    labelled = {name: site for name, site in sites.items() if not site.is_empty}
    label = next(iter((labelled or sites).values())).target.name
    worded = [name for name, site in labelled.items() if site.target.kind != "number"]
    classes = _order_classes(declared, [c for site in labelled.values() for c in site.classes])
    if task == "auto":
        task = "classification" if declared or worded else _guess_task(label, labelled, classes)
    if task == "regression":
        if worded:
            raise TrisaFedError(f"regression needs numbers, but '{label}' at '{worded[0]}' is text")
        target = _merge_columns({name: site.target for name, site in sites.items()})
        if not target.scale:
            raise NotEnoughData(f"no site has enough rows yet to tell the scale of '{label}'")
        return {"task": task, "target": target}
    for name, site in labelled.items():
        if name in worded:
            continue
        if worded and not any(_whole_numbers([c]) for w in worded for c in labelled[w].classes):
            raise TrisaFedError(f"'{label}' holds numbers at '{name}', but words at '{worded[0]}'")
        if not site.classes and not classes:
            raise TrisaFedError(f"'{label}' at '{name}' does not look like classes; declare them")
    answers = {value_key(name) for name in classes if name not in DASHES}
    if answers == set(FLAGS.values()) or len(_whole_numbers(answers)) > 1:
        for name, site in labelled.items():
            for dash in set(site.classes).intersection(DASHES).difference(declared):
                raise TrisaFedError(
                    f"in '{label}' at '{name}', '{dash}' may mean no or not known; write which, or"
                    " empty those cells"
                )
    numbers = _whole_numbers(classes)
    if numbers and min(numbers) >= 0 and max(numbers) < max(100, 2 * len(numbers)):
        classes = [str(number) for number in range(max(numbers) + 1)]  # label 3 is output 3
    if len(classes) < 2:
        raise NotEnoughData(f"two classes are needed, and the sites hold {classes}; declare more")
    return {"task": task, "classes": classes, "target": Column(name=label, kind="category")}


def _guess_task(label: str, sites: Mapping[str, SiteSummary], classes: list[str]) -> Task:
    """Whether labels that are all numbers name classes or measure something."""
    numbers = _whole_numbers(classes)
    many = len(numbers) > FEW_CLASSES
    enumerated = many and numbers[0] in (0, 1) and numbers[-1] - numbers[0] < len(numbers)
    if all(site.classes for site in sites.values()):
        if enumerated or not many:
            return "classification"
    elif not enumerated:
        return "regression"
    raise TrisaFedError(
        f"'{label}' holds {len(numbers)} different whole numbers, which may be classes or "
        "amounts; set the task to classification or regression"
    )


def _order_classes(declared: Sequence[str], held: Iterable[str]) -> list[str]:
    spellings: dict[str, str] = {}
    for name in [*declared, *sorted(held, key=lambda name: (value_key(name), name))]:
        spellings.setdefault(value_key(name), name)
    return [str(number) for number in _whole_numbers(spellings)] or list(spellings.values())


def _whole_numbers(names: Iterable[str]) -> list[int]:
    """The names as sorted numbers, or nothing if any of them is not one."""
    try:
        return sorted(int(name) for name in names)
    except ValueError:
        return []
