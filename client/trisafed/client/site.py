"""A whole client from the names of a model and of data, as `trisafed client` runs it."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from google.protobuf.json_format import MessageToDict, ParseDict
from torch.utils.data import Dataset

from trisafed.client.client import Client
from trisafed.client.connection import Connection
from trisafed.client.memory import default_folder
from trisafed.common.constants import GIVE_UP_SECONDS
from trisafed.common.data.examples import hold_out
from trisafed.common.data.schema import Schema
from trisafed.common.data.sources import Source
from trisafed.common.errors import TrisaFedError
from trisafed.common.files import check_writable
from trisafed.common.model_file import save_model_file
from trisafed.common.models import build_model, move_to, needs_schema, require_fitting_data
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.supervised import score, size_of

log = logging.getLogger("trisafed")


class _Split:
    """A source as it now is, in a part to train on and a part that is held out."""

    def __init__(self, source: Source, schema: Schema | None, held_share: float) -> None:
        self._source, self._schema, self._held_share = source, schema, held_share
        self._whole = source.load(schema)
        self._size = size_of(self._whole)
        self._parts = hold_out(self._whole, held_share)
        self._trouble = ""

    def parts(self) -> tuple[Dataset[Any], Dataset[Any]]:
        try:
            whole = self._source.load(self._schema)
        except TrisaFedError as error:
            # Nobody is watching a device that has run for weeks: one bad row must not end it.
            if str(error) != self._trouble:
                log.warning("%s; training goes on with the data as it was before", error)
            self._trouble = str(error)
            return self._parts
        if whole is not self._whole or size_of(whole) != self._size:
            self._whole, self._size, self._trouble = whole, size_of(whole), ""
            self._parts = hold_out(whole, self._held_share)
        return self._parts


def _agree_on_data(connection: Connection, source: Source) -> Schema:
    def attempt() -> bytes:
        summary = source.summary()
        assert summary
        request = ParseDict(summary.model_dump(), pb.DataDescription())
        return connection.agree(request.SerializeToString())

    connection.open()
    with closing(connection):
        reply = pb.DataDescription.FromString(connection.persist(attempt))
    return Schema.model_validate(MessageToDict(reply))


def run_site(
    server: str | Path,
    model_spec: str,
    source: Source,
    *,
    held_share: float = 0.1,
    device: str = "cpu",
    save: Path | None = None,
    insecure: bool = False,
    name: str | None = None,
    state: Path | None = None,
    give_up_after: float = GIVE_UP_SECONDS,
) -> None:
    """`save` is for the final model, with this device's own local layers."""
    if save:
        check_writable(save)
    state = state or default_folder()
    connection = Connection(server, insecure, name, state, give_up_after)
    # A mistake here should show before this site has had a say in the schema, and has waited.
    summary, model = source.summary(), None
    if needs_schema(model_spec):
        require_fitting_data(model_spec, summary)
    else:
        model = move_to(build_model(model_spec), device)
    schema = _agree_on_data(connection, source) if summary else None
    if model is None:
        model = move_to(build_model(model_spec, schema), device)
    data = _Split(source, schema, held_share)
    client = Client(
        server,
        model,
        evaluate=(lambda model: score(model, data.parts()[1])) if held_share else None,
        insecure=insecure,
        name=name,
        state=state,
        give_up_after=give_up_after,
    )
    client.fit(lambda: data.parts()[0])
    if save:
        tensors = {
            key: value.cpu().contiguous().clone() for key, value in model.state_dict().items()
        }
        save_model_file(save, tensors, {"schema": schema.model_dump_json()} if schema else {})
