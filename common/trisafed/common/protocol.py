"""What both ends of a connection must know beyond the generated messages."""

import re
from collections.abc import Collection, Iterable
from dataclasses import asdict

from trisafed.common.errors import Refused
from trisafed.common.layout import PIECE_BYTES, Group, Layout, Role, Slot, TensorSpec
from trisafed.common.proto import federation_pb2 as pb

SERVICE = "trisafed.v1.Federation"
MAX_MESSAGE_BYTES = 4 * 2**20
MAX_METRICS = 64
MAX_METRIC_NAME = 64
NAME_HEADER = "trisafed-name-bin"
DEVICE_HEADER = "trisafed-device"

_NAME = re.compile(r"\w[\w.@ -]{0,63}")


def check_name(name: str) -> str:
    """Client names end up in logs and file names, so they are plain."""
    if not _NAME.fullmatch(name):
        raise Refused(
            f"{name[:80]!r} is not a valid client name: use up to 64 letters, digits, spaces"
            " and . _ @ -, starting with a letter or digit"
        )
    return name


def check_metric_names(names: Collection[str]) -> None:
    if len(names) > MAX_METRICS:
        raise Refused(f"{len(names)} metrics are more than the limit of {MAX_METRICS}")
    for name in names:
        if not (0 < len(name) <= MAX_METRIC_NAME and name.isprintable()):
            raise Refused(
                f"the metric name {name[:80]!r} must be 1 to {MAX_METRIC_NAME} printable characters"
            )


def channel_options(ping_seconds: float, answer_seconds: float) -> list[tuple[str, int]]:
    return [
        ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", int(ping_seconds * 1000)),
        ("grpc.keepalive_timeout_ms", int(answer_seconds * 1000)),
        ("grpc.http2.ping_timeout_ms", int(answer_seconds * 1000)),
        # Training can keep a stream silent for hours, and pings must go on meanwhile.
        ("grpc.http2.max_pings_without_data", 0),
        # A fixed window. Left to grow, gRPC buffers whole models for each transfer.
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", 2 * PIECE_BYTES + 1024),
        ("grpc.http2.max_frame_size", 2 * PIECE_BYTES),
    ]


def spec_to_proto(spec: TensorSpec) -> pb.Tensor:
    return pb.Tensor(**{**asdict(spec), "role": spec.role.name})


def spec_from_proto(tensor: pb.Tensor) -> TensorSpec:
    names = (tensor.name, *tensor.aliases, tensor.dtype)
    if not all(name.isprintable() and len(name) <= 1000 for name in names):
        raise Refused(f"tensor {tensor.name[:80]!r} has an unprintable or overlong name or dtype")
    return TensorSpec(
        tensor.name, tuple(tensor.shape), tensor.dtype, _role(tensor.role), tuple(tensor.aliases)
    )


def _role(number: "pb.Tensor.Role.ValueType") -> Role:
    if not pb.Tensor.TRAINED <= number <= pb.Tensor.LOCAL:
        raise Refused(f"{number} is not a tensor role")
    return Role[pb.Tensor.Role.Name(number)]


def layout_to_proto(layout: Layout) -> list[pb.Group]:
    return [
        pb.Group(
            role=pb.Tensor.Role.Value(group.role.name),
            dtype=group.dtype,
            size=group.size,
            deep=group.deep,
            roundable=group.roundable,
            slots=[
                pb.Group.Slot(tensor=spec_to_proto(slot.tensor), offset=slot.offset)
                for slot in group.slots
            ],
        )
        for group in layout
    ]


def layout_from_proto(groups: Iterable[pb.Group]) -> Layout:
    return tuple(
        Group(
            _role(group.role),
            group.dtype,
            group.size,
            group.deep,
            group.roundable,
            tuple(Slot(spec_from_proto(slot.tensor), slot.offset) for slot in group.slots),
        )
        for group in groups
    )
