"""Whatever bytes arrive are decoded or refused, within a cap on memory."""

import resource
import struct
import warnings
from collections import Counter

import numpy as np
import psutil
import pytest
from torch import nn, ones, zeros

from tests.models import holding
from trisafed.common.codecs import CODECS, decode_piece
from trisafed.common.codecs.floating import encode_nearest
from trisafed.common.errors import Refused
from trisafed.common.framing import chunks, frame, parse, unframe
from trisafed.common.layout import BLOCK, Role
from trisafed.common.proto import federation_pb2 as pb
from trisafed.common.settings import Layers
from trisafed.common.tensors import describe
from trisafed.server.learning.planning import plan_layout, read_weights
from trisafed.server.learning.uploads import Inspection, check_parts
from trisafed.server.rules.facts import Update

HEADROOM = 256 * 2**20
NASTY = [
    b"\xff" * 4,
    b"\x00\x00\x80\x7f",
    b"\xff\xff\x7f\x7f",
    b"\x12\xff\xff\xff\xff\x0f",
    b"\x13",
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.integers(4)):
        # Prefixes, headers and scales lie at the front.
        at = int(rng.integers(min(len(data), rng.choice([8, 64, 2**30])) + 1))
        patch = NASTY[rng.integers(len(NASTY))] if rng.random() < 0.5 else rng.bytes(1)
        match rng.integers(8):
            case 0:
                del data[at : at + rng.choice([1, 4, 2**30])]
            case 1:
                data[at:at] = patch * rng.choice([1, 300])
            case _:
                data[at : at + len(patch)] = patch[: len(data) - at]
    return bytes(data)


def fuzz_pieces(rng):
    for codec in CODECS:
        for dtype in ("float32", "float64"):
            for count in [BLOCK, 3 * BLOCK, 40 * BLOCK] * 200 + [2**17] * 5:
                data = CODECS[codec].encode(rng.normal(size=count).astype(dtype), rng).tobytes()
                data = rng.bytes(len(data)) if rng.random() < 0.2 else mutated(data, rng)

                def attempt(codec=codec, data=data, count=count, dtype=dtype):
                    values = decode_piece(codec, data, slice(0, count), dtype)
                    assert (values.shape, values.dtype) == ((count,), dtype)

                yield attempt


def fuzz_mantissas(rng):
    for bits in list(range(1, 24)) * 100:
        count = int(rng.choice([BLOCK, 40 * BLOCK]))
        data = mutated(encode_nearest(rng.normal(size=count), bits).tobytes(), rng)

        def attempt(data=data, count=count):
            assert decode_piece("float", data, slice(0, count), "float32").shape == (count,)

        yield attempt


def fuzz_frames(rng):
    header = pb.UpdateChunk.Header(task=7, metrics={"loss": 1}, parts=[pb.Part(codec="int4")])
    seeds = [pb.UpdateChunk(header=header, pieces=[b"ab", b""]).SerializeToString()]
    seeds += [frame(np.zeros(size, np.uint8)) for size in (0, 2**14 - 1, 2**14, 2**14 + 9)]
    for seed in seeds * 1000 + [frame(np.zeros(2**21 - 1, np.uint8))] * 30:
        for kind in (pb.UpdateChunk, pb.ModelChunk):

            def attempt(data=mutated(seed, rng), kind=kind):  # noqa: B008
                chunk, pieces = unframe(data, kind)
                try:
                    plain = parse(data, kind)
                except Refused:
                    pytest.fail("the short cut took what protobuf refuses")
                assert (chunk.header, list(map(bytes, pieces))) == (plain.header, plain.pieces)

            yield attempt


def fuzz_uploads(rng):
    model = holding(wide=ones(40 * BLOCK), precise=ones(BLOCK).double(), tiny=ones(3))
    model.norm = nn.BatchNorm1d(2)
    model.register_buffer("mask", zeros(5).bool())
    model.frozen = nn.Parameter(ones(2), requires_grad=False)
    layout = plan_layout(describe(model), Layers())
    weights = read_weights(layout, model.state_dict())
    for codec in list(CODECS) * 500:
        parts = [
            pb.Part(group=index, codec=codec if group.roundable else "lossless")
            for index, group in enumerate(layout)
            if group.role is not Role.FROZEN
        ]
        messages = [pb.UpdateChunk(header={"parts": parts}).SerializeToString()]
        messages += [frame(CODECS[p.codec].encode(weights[p.group], rng)) for p in parts]
        victim = rng.integers(len(messages))
        messages[victim] = mutated(messages[victim], rng)
        messages = list(chunks(messages)) if rng.random() < 0.3 else messages

        def attempt(messages=messages, holds_values=rng.random() < 0.5):  # noqa: B008
            chunk, first = unframe(messages[0], pb.UpdateChunk)
            named = [(part.group, part.codec) for part in chunk.header.parts]
            check_parts(layout, named, [i for i, g in enumerate(layout) if g.role is Role.TRAINED])
            inspection = Inspection(layout, named, weights, holds_values)
            inspection.take(first)
            for data in messages[1:]:
                inspection.take(unframe(data, pb.UpdateChunk)[1])
            assert np.isfinite(
                list(inspection.measured(Update(1, "a", 0, 1, 0)).norms.values())
            ).all()

        yield attempt


def cap_memory():
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + HEADROOM, most))
    with pytest.raises(MemoryError):
        bytearray(2 * HEADROOM)


@pytest.mark.parametrize("fuzz", [fuzz_pieces, fuzz_mantissas, fuzz_frames, fuzz_uploads])
def test_each_input_is_decoded_or_refused(lab, fuzz):
    def job():
        outcomes = Counter()
        warnings.simplefilter("error")
        cap_memory()
        for attempt in fuzz(np.random.default_rng(0)):
            try:
                attempt()
            except Refused:
                outcomes["refused"] += 1
            else:
                outcomes["decoded"] += 1
        return outcomes

    outcomes = lab.spawn(job).result()
    assert min(outcomes["decoded"], outcomes["refused"]) > outcomes.total() / 10


@pytest.mark.parametrize("unit", [b"\x12\x00", b"\x12\x01x", b"\x12\x02xy"])
def test_a_message_of_a_million_tiny_pieces_is_refused(lab, unit):
    def job():
        layout = plan_layout(describe(holding(w=ones(3))), Layers())
        inspection = Inspection(layout, [(0, "lossless")], [np.zeros(3)], False)
        cap_memory()
        with pytest.raises(Refused):
            inspection.take(unframe(unit * (2**22 // len(unit)), pb.UpdateChunk)[1])

    lab.spawn(job).result()


def zstd_zeros(declared, runs):
    """A frame, written out so that it can lie about its size. Each run takes four bytes."""
    head = struct.pack("<IBBQ", 0xFD2FB528, 0xC0, 7 << 3, declared)
    kinds = [2] * (len(runs) - 1) + [3]  # a run of one byte, and the last such
    blocks = (struct.pack("<I", run << 3 | kind) for run, kind in zip(runs, kinds, strict=True))
    return head + b"".join(blocks)


def test_a_frame_that_claims_or_inflates_to_another_size_is_refused(lab):
    count, gigabyte = 2**17, [2**17] * 2**13

    def decode(declared, runs):
        data = struct.pack("<fB", 1, 1) + zstd_zeros(declared, runs)
        return decode_piece("float", data, slice(0, count), "float32")

    def job():
        cap_memory()
        assert not decode(count, [count]).any()
        for lie in [(2**30, gigabyte), (2**60, [count]), (count, gigabyte), (count, [count - 1])]:
            with pytest.raises(Refused, match="zstd frame"):
                decode(*lie)

    lab.spawn(job).result()
