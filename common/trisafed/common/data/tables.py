"""CSV and Parquet files, watched as they grow and described for the other sites."""

import os
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from trisafed.common.data.base import Source, Split, check_size, class_indices, warn_once
from trisafed.common.data.disclosure import describe_labels, describe_numbers, describe_words
from trisafed.common.data.examples import Examples, no_examples
from trisafed.common.data.files import TABLE_SUFFIXES, Listing, Stamp, stamp
from trisafed.common.data.schema import (
    Column,
    Kind,
    Schema,
    SiteSummary,
    column_key,
    merge_kinds,
    value_key,
)
from trisafed.common.data.sheet import IDENTIFIER, Sheet, read_sheet
from trisafed.common.data.table_inputs import check_unit, encode_inputs
from trisafed.common.errors import TrisaFedError

MAX_DIFFERENT_WORDS = 10_000


@dataclass
class _File:
    stamp: Stamp | None
    sheet: Sheet | None
    encoded: tuple[Schema, Examples] | None = None


class TableSource(Source):
    def __init__(self, path: Path, label: str, split: Split) -> None:
        super().__init__(str(path))
        self._label = label
        self._listing = Listing(path, TABLE_SUFFIXES, split)
        self._files: dict[str, _File] = {}

    def _refresh(self) -> bool:
        stamps = {path: stamp(path) for path in self._listing.files()}
        if stamps == {path: file.stamp for path, file in self._files.items()}:
            return False
        files = {path: file for path, file in self._files.items() if path in stamps}
        for path, seen in stamps.items():
            known = files.get(path)
            if known is None or known.stamp != seen:
                sheet = read_sheet(path, [self._label], self._label, growing=known is not None)
                files[path] = _File(seen, sheet or (known.sheet if known else None))
        self._files = files
        return True

    @property
    def _sheets(self) -> list[Sheet]:
        return [file.sheet for file in self._files.values() if file.sheet]

    def _describe(self) -> SiteSummary:
        sheets = self._sheets
        names = {key: name for sheet in sheets for key, name in sheet.names.items()}
        label = names.pop(column_key(self._label), self._label)
        if identifiers := [name for name in names.values() if IDENTIFIER.fullmatch(name)]:
            warn_once(f"{self.name}: identifiers are not used: {', '.join(identifiers)}")
        columns = [_describe(name, sheets) for name in names.values() if name not in identifiers]
        if sheets and _kind(label, sheets) == "number":
            numbers = np.concatenate([sheet[label].numbers for sheet in sheets])
            target, classes = describe_labels(label, numbers[~np.isnan(numbers)])
        else:
            target, classes = describe_labels(label, _counts(label, sheets))
        return SiteSummary(kind="table", columns=columns, target=target, classes=classes)

    def _build(self, schema: Schema | None) -> Examples:
        schema = self._require(schema, "table")
        check_size(self.name, sum(len(sheet.rows) for sheet in self._sheets), 4 * schema.inputs)
        parts = []
        for file in self._files.values():
            if file.sheet:
                if file.encoded is None or file.encoded[0] != schema:
                    file.encoded = schema, self._encode(file.sheet, schema)
                parts.append(file.encoded[1])
        if len(parts) < 2:
            return parts[0] if parts else no_examples()
        fields = ("inputs", "targets", "identities")
        return Examples(*(torch.cat([getattr(part, name) for part in parts]) for name in fields))

    def _encode(self, sheet: Sheet, schema: Schema) -> Examples:
        labels, agreed = sheet[self._label], schema.target.name
        # A site may have its own name for the label, but not take another column for it.
        is_input = column_key(self._label) in (column_key(c.name) for c in schema.columns)
        if is_input or (agreed in sheet and sheet[agreed] is not labels):
            raise TrisaFedError(f"the run predicts '{agreed}', but --label is '{self._label}'")
        if schema.task == "regression":
            check_unit(sheet, self._label, schema.target)
            labelled = ~np.isnan(labels.numbers)
            targets = torch.tensor(labels.numbers[labelled])
        else:
            names, codes = labels.words
            labelled = codes >= 0
            targets = torch.from_numpy(class_indices(names, codes, schema, labels.place))
        inputs = encode_inputs(sheet, schema)
        identities = sheet.rows[labelled] + zlib.crc32(os.fsencode(Path(sheet.path).name))
        inputs = inputs if labelled.all() else inputs[labelled]
        return Examples(torch.from_numpy(inputs), targets, torch.from_numpy(identities))


def _kind(name: str, sheets: list[Sheet]) -> Kind:
    return merge_kinds(name, {sheet.path: sheet[name].kind for sheet in sheets})


def _counts(name: str, sheets: list[Sheet]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for sheet in sheets:
        counts.update(sheet[name].counts())
    return counts


def _describe(name: str, sheets: list[Sheet]) -> Column:
    kind = _kind(name, sheets)
    if kind in ("number", "date"):
        values = np.concatenate([sheet[name].values(kind) for sheet in sheets])
        return describe_numbers(name, values, kind)
    if kind != "category":
        return Column(name=name, kind=kind)
    column = Column(name=name, kind="text")
    if len(spellings := _counts(name, sheets)) <= MAX_DIFFERENT_WORDS:
        counts: Counter[str] = Counter()
        for spelling, count in spellings.items():
            counts[value_key(spelling)] += count
        column = describe_words(name, counts)
    if column.kind == "text":
        warn_once(f"{sheets[0].path}: column '{name}' looks like free text, which is not used")
    return column
