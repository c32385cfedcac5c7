"""One of the demo's devices by itself, as a container or another machine runs it."""

import logging
import zlib
from functools import cache
from pathlib import Path

from trisafed.cli.demo.fleet import plan_fleet
from trisafed.client import Client
from trisafed.common.data.examples import Examples
from trisafed.common.data.sources import open_source
from trisafed.common.errors import TrisaFedError
from trisafed.common.models import DemoCnn

log = logging.getLogger("trisafed")


def run_lone_device(invite: Path, devices: int, state: Path | None) -> None:
    """The client that the server calls NAME-3 trains on the third of `devices` disjoint shares."""
    sample = open_source("sample").load(None)
    assert isinstance(sample, Examples)
    fleet = {str(n): device for n, device in enumerate(plan_fleet(sample.targets, devices), 1)}

    @cache
    def share_of(name: str) -> Examples:
        if not (device := fleet.get(name.rpartition("-")[2])):
            raise TrisaFedError(
                f"'{name}' has no share of the data: the name must end in -1 to -{devices},"
                f" as those of `trisafed invite NAME --devices {devices}` do"
            )
        own = Examples(sample.inputs[device.indices], sample.targets[device.indices])
        checksum = zlib.crc32(own.inputs.numpy().tobytes())
        log.info(
            "%s holds %d images (%08x) of classes %s", name, len(own), checksum, device.classes
        )
        return own

    client = Client(invite, DemoCnn(), state=state)
    client.fit(lambda: share_of(client.name or ""))
