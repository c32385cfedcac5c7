"""Images whose pixels are not bytes, and files that are too large to decode."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from trisafed.common.data.disclosure import describe_range
from trisafed.common.data.schema import Schema, agree
from trisafed.common.data.sources import open_source, read_inputs
from trisafed.common.errors import TrisaFedError

RAMP = np.arange(256).reshape(16, 16)


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def png(values, size=None):
    """16 bits a band, which Pillow cannot write in colour."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    height, width, bands = np.atleast_3d(values).shape
    header = struct.pack(">IIBB3x", *(size or (width, height)), 16, [0, 4, 2, 6][bands - 1])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


def tiff(values, deflated=False, orientation=1, planar=1):
    """In the dtype and the byte order of `values`."""
    height, width, bands = np.atleast_3d(values).shape
    order = ">" if values.dtype.byteorder == ">" else "<"
    data = zlib.compress(values.tobytes()) if deflated else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflated else 1}
    tags |= {262: 1 if bands == 1 else 2, 273: 8, 274: orientation, 277: bands, 278: height}
    tags |= {279: len(data), 284: planar, 339: 1 + "uif".index(values.dtype.kind)}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, n) for tag, n in tags.items())
    header = (b"MM" if order == ">" else b"II") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def loaded(folder):
    source = open_source(str(folder))
    schema = agree({"a": source.summary()}, classes=["ill", "well"])
    return schema, source.load(schema)[:][0]


@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_every_grey_level_is_kept_however_few_bits_are_used(tmp_path, bits):
    put(tmp_path / "ill/1.png", png(RAMP << (bits - 8)))
    schema, inputs = loaded(tmp_path)
    assert (schema.black, schema.white) == (0, 2**bits)
    assert inputs[0, 0].tolist() == (RAMP / 256).tolist()


@pytest.mark.parametrize("deflated", [False, True])
@pytest.mark.parametrize(
    ("dtype", "first", "step", "black", "white"),
    [
        ("i1", -128, 1, -256, 256),
        (">u2", 32768, 4, 32768, 33792),
        ("<i2", -1024, 16, -4096, 4096),
        (">i2", -1024, 16, -4096, 4096),
        (">i4", 0, 2**16, 0, 2**24),
        ("<u4", 0, 2**24, 0, 2**32),
        ("<f4", 0, 1 / 255, 0, 1),
        (">f4", 290, 1 / 16, 288, 320),
    ],
)
def test_signed_wide_and_float_tiffs(tmp_path, deflated, dtype, first, step, black, white):
    values = first + step * RAMP
    put(tmp_path / "ill/1.tif", tiff(values.astype(dtype), deflated))
    schema, inputs = loaded(tmp_path)
    assert (schema.black, schema.white) == (black, white)
    assert inputs[0, 0].numpy() == pytest.approx((values - black) / (white - black), abs=1e-6)


def test_deep_colours_and_transparency(tmp_path):
    colour = np.dstack([RAMP, RAMP.T, 255 - RAMP])
    opacity = np.where(RAMP < 16, 0, 65535)  # the top row is hidden
    put(tmp_path / "ill/1.png", png(colour))
    put(tmp_path / "ill/2.tif", tiff(colour.astype(">u2")))
    put(tmp_path / "ill/3.tif", tiff(colour.astype("<u2"), deflated=True))
    put(tmp_path / "ill/4.png", png(np.dstack([colour, opacity])))
    put(tmp_path / "ill/5.png", png(np.dstack([RAMP, opacity])))
    palette = Image.fromarray(RAMP.astype(np.uint8), "P")
    palette.putpalette(colour.astype(np.uint8).tobytes())
    palette.save(tmp_path / "ill/6.png")
    _, inputs = loaded(tmp_path)
    expected = np.array([colour] * 4 + [np.dstack([RAMP] * 3), colour * 256 / 255]) / 256
    expected[3:5, 0] = 1
    assert inputs.permute(0, 2, 3, 1).numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 256)])
def test_a_tiff_on_its_side_is_turned_once(tmp_path, dtype, white):
    put(tmp_path / "ill/1.tif", tiff(RAMP[::2].astype(dtype), orientation=6))
    _, inputs = loaded(tmp_path)
    assert inputs[0, 0].numpy() == pytest.approx(np.rot90(RAMP[::2], -1) / white)


def test_a_value_means_the_same_at_every_site_and_in_predictions(tmp_path, caplog):
    for site, factor in (("dim", 4), ("bright", 16), ("late", 256)):
        put(tmp_path / site / "ill/1.png", png(np.full((16, 16), 512)))
        put(tmp_path / site / "well/1.png", png(RAMP * factor))
    sources = {site.name: open_source(str(site)) for site in tmp_path.iterdir()}
    schema = agree({site: sources[site].summary() for site in ("dim", "bright")})
    for site in ("dim", "bright", "late"):
        assert not caplog.text
        assert sources[site].load(schema)[0][0].unique().tolist() == [0.125]
    assert "between 0 and 65536, but the run's lie between 0 and 4096" in caplog.text
    assert sources["late"].load(schema)[1][0].max() == 255 / 16
    assert read_inputs(tmp_path / "dim/ill/1.png", schema)[0].unique().tolist() == [0.125]


@pytest.mark.parametrize(
    ("dtype", "marker", "drawn_to"), [("<i2", -32768, -253), ("<u2", 65535, 509)]
)
def test_padding_and_hot_pixels_do_not_dwarf_the_signal(tmp_path, dtype, marker, drawn_to):
    values = np.where(RAMP == 0, marker, RAMP).astype(dtype)  # the others run from 1 to 255
    for name in "ab":
        put(tmp_path / name / "scan.tif", tiff(values))
    source = open_source(str(tmp_path))
    schema = agree({"site": source.summary()}, (), "auto")
    span = schema.white - schema.black
    assert span <= 1024
    pixels = source.load(schema).inputs[0].flatten() * span + schema.black
    assert pixels.tolist() == pytest.approx([drawn_to, *range(1, 256)], abs=0.01)


def test_an_odd_image_does_not_set_the_range():
    assert describe_range([(3, 4000)] * 9 + [(-32768, 65535)]) == (0, 4096)


def test_a_schema_of_an_older_release_keeps_its_meaning(tmp_path, caplog):
    stored = '{"kind": "images", "classes": ["a", "b"], "channels": 1, "height": 16, "width": 16}'
    put(tmp_path / "1.png", png(RAMP * 16))
    inputs, _ = read_inputs(tmp_path, Schema.model_validate_json(stored))
    assert torch.equal(inputs[0, 0], torch.from_numpy(RAMP // 16) / 255)
    assert "keeps only their top 8 bits" in caplog.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (png(np.zeros((1, 1, 4)), size=(13_000, 13_000)), "13000×13000 pixels are over the limit"),
        (tiff(np.full((4, 4), np.nan, "f4")), "NaN"),
        (tiff(np.ones((4, 4, 3), "u2"), planar=2), "not read in this layout"),
        (b"P6 1 1 65535\n" + bytes(6), "not read in this layout"),
        (tiff(np.ones((4, 4), "f8")), "its format is not known"),
    ],
    ids=["huge", "nan", "planar", "ppm", "double"],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_what_cannot_be_read_whole_is_named(tmp_path, caplog, data, message):
    put(tmp_path / "ill/1.png", png(RAMP))
    put(tmp_path / "ill/2.png", data)
    schema, inputs = loaded(tmp_path)
    assert len(inputs) == 1 and message in caplog.text
    with pytest.raises(TrisaFedError, match=rf"2\.png: .*{message}"):
        read_inputs(tmp_path, schema)
