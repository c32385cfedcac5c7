"""`trisafed predict`: an exported model on new rows or images."""

import csv
import json
import sys
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from trisafed.common.data.schema import Schema
from trisafed.common.data.sources import read_inputs
from trisafed.common.errors import TrisaFedError
from trisafed.common.model_file import load_model_file
from trisafed.common.models import build_model, built_in_for
from trisafed.common.supervised import predict
from trisafed.common.text import spreadsheet_text
from trisafed.server.export import describe_missing_layers

_BATCH = 1024


@torch.no_grad()
def print_predictions(weights: Path, data: Path, model_spec: str | None) -> None:
    model, schema = _load(weights, model_spec)
    inputs, names = read_inputs(data, schema)
    outputs = torch.cat([predict(model, batch) for batch in inputs.split(_BATCH)])
    columns = [(name, list(map(spreadsheet_text, cells))) for name, cells in names.items()]
    if schema.kind != "images":
        columns.insert(0, ("row", list(range(1, len(inputs) + 1))))
    columns[1:1] = _answers(outputs, schema)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(spreadsheet_text(name) for name, _ in columns)
    writer.writerows(zip(*(cells for _, cells in columns), strict=True))


def _load(weights: Path, model_spec: str | None) -> tuple[nn.Module, Schema]:
    if not weights.is_file():
        raise TrisaFedError(f"{weights} is not a file; `trisafed export` writes the model to one")
    state, metadata = load_model_file(weights)
    if "local" in metadata:
        raise TrisaFedError(describe_missing_layers(weights, json.loads(metadata["local"])))
    try:
        schema = Schema.model_validate_json(metadata["schema"])
    except (KeyError, ValidationError) as error:
        raise TrisaFedError(
            f"{weights} was not trained on tables or image folders; load it in Python"
        ) from error
    spec = model_spec or built_in_for(schema)
    model = build_model(spec, schema).eval()
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise TrisaFedError(
            f"{weights} does not fit the model '{spec}'; give the --model that the run used"
        ) from error
    return model, schema


def _answers(outputs: Tensor, schema: Schema) -> list[tuple[str, list[object]]]:
    label = schema.target.name or "prediction"
    if schema.task == "regression":
        return [(label, [f"{value:.7g}" for value in outputs.flatten().tolist()])]
    if outputs.numel() == len(outputs):  # one logit for two classes
        outputs = torch.stack([torch.zeros(len(outputs)), outputs.flatten()], dim=1)
    chances, winners = outputs[:, : len(schema.classes)].softmax(1).max(1)
    classes = list(map(spreadsheet_text, schema.classes))
    return [
        (label, [classes[winner] for winner in winners.tolist()]),
        ("probability", [f"{chance:.4f}" for chance in chances.tolist()]),
    ]
