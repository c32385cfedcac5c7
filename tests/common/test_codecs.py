import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trisafed.common.codecs import CODECS, decode_piece
from trisafed.common.framing import chunks, frame, unframe
from trisafed.common.proto import federation_pb2 as pb

rounded = pytest.mark.parametrize(("codec", "levels"), [("int8", 127), ("int4", 7)])


def round_trip(codec, values, seed=0):
    data = CODECS[codec].encode(values, np.random.default_rng(seed))
    return decode_piece(codec, data.tobytes(), slice(0, len(values)), str(values.dtype))


def test_the_bytes_are_those_that_the_proto_file_specifies():
    values = np.zeros(128, np.float32)
    values[[0, 1, 64]] = 14, -4, -14
    data = CODECS["int4"].encode(values, np.random.default_rng()).tobytes()
    assert data == np.float32(2).tobytes() + bytes([0x1F, 0x86] + [0x88] * 62)
    values[0] = 254
    data = CODECS["int8"].encode(values, np.random.default_rng()).tobytes()
    assert data == np.float32(2).tobytes() + bytes([127, 254] + [0] * 62 + [249] + [0] * 63)


@rounded
@given(seed=st.integers(0, 2**32), exponents=st.lists(st.integers(-30, 30), min_size=1, max_size=5))
def test_each_block_is_off_by_less_than_its_own_step(codec, levels, seed, exponents):
    noise = np.random.default_rng(seed).standard_normal((len(exponents), 128))
    blocks = (noise * 10.0 ** np.array(exponents)[:, None]).astype(np.float32)
    errors = np.abs(round_trip(codec, blocks.ravel(), seed).reshape(blocks.shape) - blocks)
    assert (errors.max(1) <= np.abs(blocks).max(1) / levels * 1.0001).all()


@rounded
def test_rounding_is_unbiased_and_keeps_zeros(codec, levels):
    values = np.tile(np.array([levels, 0.25, -0.25, 0], np.float32), 2**16)
    decoded = round_trip(codec, values).reshape(-1, 4)
    assert decoded.mean(0) == pytest.approx([levels, 0.25, -0.25, 0], abs=0.01)
    assert not decoded[:, 3].any()
    assert not round_trip(codec, np.zeros(128, np.float32)).any()


@given(st.lists(st.sampled_from([0, 1, 127, 128, 16383, 16384, 2**20]), min_size=1, max_size=5))
def test_framed_pieces_are_ordinary_protobuf(sizes):
    pieces = [np.full(size, number, np.uint8) for number, size in enumerate(sizes)]
    messages = list(chunks(map(frame, pieces)))
    by_protobuf = [piece for data in messages for piece in pb.UpdateChunk.FromString(data).pieces]
    by_us = [bytes(piece) for data in messages for piece in unframe(data, pb.ModelChunk)[1]]
    assert by_protobuf == by_us == [piece.tobytes() for piece in pieces]
