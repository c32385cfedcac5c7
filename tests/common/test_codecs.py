import struct

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from trisafed.common.codecs import CODECS, decode_piece
from trisafed.common.codecs.floating import encode_nearest
from trisafed.common.errors import Refused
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


def opened(data):
    return *struct.unpack_from("<fB", data), list(zstandard.decompress(data[5:].tobytes()))


def decoded(data, count):
    return decode_piece("float", bytes(data), slice(0, count), "float32")


def of_every_scale(seed, count=1024):
    rng = np.random.default_rng(seed)
    return (rng.choice([-1, 1], count) * 10 ** rng.uniform(-12, 12, count)).astype(np.float32)


def test_float_bytes_are_those_that_the_proto_file_specifies():
    # Over the scale they are 1, −1, 1.5·2⁻¹, 2⁻³, 0, 2⁻⁶² and 2⁻⁶³, and 1 has the exponent 63.
    values = np.array([24, -24, 18, 3, 0, 24 * 2.0**-62, 24 * 2.0**-63], np.float32)
    data = CODECS["float"].encode(values, np.random.default_rng())
    assert opened(data) == (24, 1, [0x7E, 0xFE, 0x7D, 0x78, 0, 2, 1])
    assert decoded(data, 7).tolist() == values.tolist()
    # In binary, 13/16 is 1.101·2⁻¹. 5.3/16 is 1.0101…·2⁻², and 1.011·2⁻² is the nearest.
    data = encode_nearest(np.array([13, -5.3], np.float32), 3)
    assert opened(data) == (16, 3, [0x7D, 0xFA, 0b01000000, 0b11000000])
    assert decoded(data, 2).tolist() == [13, -5.5]


@given(seed=st.integers(0, 2**32))
def test_a_float_upload_is_off_by_a_share_of_each_value_whatever_the_others(seed):
    values = of_every_scale(seed)
    errors, floor = np.abs(round_trip("float", values, seed) - values), np.abs(values).max() / 2**63
    assert (errors <= np.maximum(np.abs(values) / 2, floor) * 1.0001).all()


@pytest.mark.parametrize("bits", range(1, 24))
def test_nearest_floats_are_off_by_half_a_step_and_the_same_in_any_piece(bits):
    values = of_every_scale(bits)
    whole = decoded(encode_nearest(values, bits), 1024)
    floor = 2.0 ** (40 - 62)  # the scale is 2⁴⁰, and below the window the step stays the same
    half_steps = np.maximum(np.abs(values), floor) / 2 ** (bits + 1)
    assert (np.abs(whole - values) <= half_steps + floor / 2**24).all()
    for some in (whole, whole[np.abs(whole) < 1e3], whole[np.abs(whole) < 1e-6]):
        assert np.array_equal(decoded(encode_nearest(some, bits), len(some)), some)


def test_float_uploads_are_unbiased_and_keep_zeros_and_constants():
    row = np.array([7e6, 5e6, -1.1, 3e-9, -1e-12, 0], np.float32)
    rows = round_trip("float", np.tile(row, 2**15)).reshape(-1, 6)
    assert rows.mean(0, dtype=float) == pytest.approx(row, rel=0.005, abs=0)
    for constant in (0, 0.1, -3e38, 1e-37):
        values = np.full(128, constant, np.float32)
        assert np.array_equal(round_trip("float", values), values)


def test_the_largest_float32_stays_finite():
    values = np.array([np.finfo(np.float32).min, 0], np.float32)
    assert np.array_equal(decoded(encode_nearest(values, 7), 2), values)


@pytest.mark.parametrize("fault", [np.nan, np.inf, -np.inf])
def test_a_float_that_is_not_finite_arrives_in_its_place_and_spoils_no_other(fault):
    values, expected = np.array([[4, -3, fault, 0], [4, -3, np.nan, 0]], np.float32)
    assert np.array_equal(round_trip("float", values), expected, equal_nan=True)
    assert np.array_equal(decoded(encode_nearest(values, 7), 4), expected, equal_nan=True)


def test_each_plane_is_entropy_coded():
    rng = np.random.default_rng(0)
    values = rng.standard_normal(100_000, np.float32)
    assert len(CODECS["float"].encode(values, rng)) * 8 / len(values) < 4.65
    for bits in (3, 5, 7, 12):
        assert len(encode_nearest(values, bits)) * 8 / len(values) < 3.7 + bits


def piece(content=bytes(128), scale=1, bits=1, **options):
    return struct.pack("<fB", scale, bits) + zstandard.ZstdCompressor(**options).compress(content)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (piece()[:5], "only 5 bytes"),
        (piece(bits=0), "0 bits of mantissa"),
        (piece(bits=24), "24 bits of mantissa"),
        (piece(scale=np.nan), "the scale nan"),
        (piece(scale=-1), "the scale -1"),
        (piece(bits=2), "must declare 256 bytes"),
        (piece(bytes(129)), "must declare 128 bytes"),
        (piece(write_content_size=False), "must declare 128 bytes"),
        (piece()[:-1], "not one valid zstd frame"),
        (piece() + b"\0", "not one valid zstd frame"),
        (piece() + piece()[5:], "not one valid zstd frame"),
        (piece()[:5] + b"garbage", "not one valid zstd frame"),
        # A frame that zstd skips, of the right size.
        (piece()[:5] + struct.pack("<II", 0x184D2A50, 128) + bytes(128), "zstd frame"),
        (piece() + bytes(512), "where 257 suffice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_float_piece_is_refused_with_its_cause(data, cause):
    with pytest.raises(Refused, match=cause):
        decoded(data, 128)


@given(st.lists(st.sampled_from([0, 1, 127, 128, 16383, 16384, 2**20]), min_size=1, max_size=5))
def test_framed_pieces_are_ordinary_protobuf(sizes):
    pieces = [np.full(size, number, np.uint8) for number, size in enumerate(sizes)]
    messages = list(chunks(map(frame, pieces)))
    by_protobuf = [piece for data in messages for piece in pb.UpdateChunk.FromString(data).pieces]
    by_us = [bytes(piece) for data in messages for piece in unframe(data, pb.ModelChunk)[1]]
    assert by_protobuf == by_us == [piece.tobytes() for piece in pieces]
