"""A connected client, as the run's thread sees it."""

from collections.abc import Callable
from dataclasses import dataclass

from trisafed.common.proto import federation_pb2 as pb


@dataclass(frozen=True, eq=False)
class Peer:
    name: str
    session: str
    evaluates: bool
    send: Callable[[pb.ServerMessage], object]
