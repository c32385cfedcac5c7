"""`trisafed predict`: an exported model on new rows or images."""

import csv
import sys
from pathlib import Path

import torch

from trisafed.common.data.schema import Schema
from trisafed.common.data.sources import input_files, read_inputs
from trisafed.common.errors import TrisaFedError
from trisafed.common.model_file import load_model_file
from trisafed.common.models import build_model, built_in_for
from trisafed.common.supervised import predict
from trisafed.common.text import spreadsheet_text

_BATCH = 1024


@torch.no_grad()
def print_predictions(weights: Path, data: Path, model_spec: str | None) -> None:
    state, metadata = load_model_file(weights)
    if "schema" not in metadata:
        raise TrisaFedError(
            f"{weights} was not trained on tables or image folders; load it in Python"
        )
    schema = Schema.model_validate_json(metadata["schema"])
    model = build_model(model_spec or built_in_for(schema), schema).eval()
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise TrisaFedError(f"give the --model that the run used. {error}") from error
    inputs = read_inputs(data, schema)
    outputs = torch.cat([predict(model, batch) for batch in inputs.split(_BATCH)])
    images = schema.kind == "images"
    names = (
        list(map(spreadsheet_text, input_files(data, schema)))
        if images
        else range(1, len(inputs) + 1)
    )
    header = ["file" if images else "row", spreadsheet_text(schema.target.name or "prediction")]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    if schema.task == "regression":
        amounts = (f"{value:.7g}" for value in outputs.flatten().tolist())
        writer.writerows([header, *zip(names, amounts, strict=True)])
        return
    if outputs.numel() == len(inputs):  # one logit for two classes
        outputs = torch.stack([torch.zeros(len(inputs)), outputs.flatten()], dim=1)
    chances, winners = outputs[:, : len(schema.classes)].softmax(1).max(1)
    classes = list(map(spreadsheet_text, schema.classes))
    writer.writerow([*header, "probability"])
    for name, winner, chance in zip(names, winners.tolist(), chances.tolist(), strict=True):
        writer.writerow([name, classes[winner], f"{chance:.4f}"])
