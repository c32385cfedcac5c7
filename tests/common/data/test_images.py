import io
import os

import numpy as np
import pytest
from PIL import Image

from trisafed.common.data.schema import Schema, agree
from trisafed.common.data.sources import open_source, read_inputs
from trisafed.common.errors import TrisaFedError

SCHEMA = Schema(kind="images", classes=["cat", "dog"], channels=1, height=4, width=4)


def save(path, colour=0, mode="L", size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(path)


def shades(source):
    return source.load(SCHEMA).inputs[:, 0, 0, 0].tolist()


def test_mixed_images_load_and_clutter_is_left_out(tmp_path):
    save(tmp_path / "Cat/1.PNG", (10, 10, 10), "RGB", (30, 20))
    save(tmp_path / "Cat/2.png", (0, 0, 0, 0), "RGBA")
    save(tmp_path / "dog/deep/3.tif", 128 * 256, "I;16")
    save(tmp_path / ".thumbnails/4.png")
    for clutter in ("dog/._3.png", "dog/Thumbs.db", "dog/corrupt.jpg"):
        (tmp_path / clutter).write_text("junk")
    source = open_source(str(tmp_path))
    assert shades(source) == [10, 255, 128]
    assert source.load(SCHEMA).targets.tolist() == [0, 0, 1]


def test_sites_agree_on_classes_size_and_channels(tmp_path):
    save(tmp_path / "north/dog/1.png", size=(640, 480))
    save(tmp_path / "south/cat/1.jpg", "red", "RGB")
    schema = agree({n: open_source(str(tmp_path / n)).summary() for n in ("north", "south")})
    north = open_source(str(tmp_path / "north")).load(schema)
    assert (north.inputs.shape, north.targets.tolist()) == ((1, 3, 48, 64), [1])


def test_new_images_are_turned_upright_and_named(tmp_path):
    image, exif = Image.fromarray(np.tile(np.uint8([255, 0, 0, 0]), (4, 1))), Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "turned.png", exif=exif)
    inputs, names = read_inputs(tmp_path, SCHEMA)
    assert inputs[0, 0].sum(1).tolist() == [4, 0, 0, 0]
    assert names == {"file": [str(tmp_path / "turned.png")]}


def test_train_and_test_folders_are_parts_unless_train_is_a_class(tmp_path):
    save(tmp_path / "pets/Train/cat/1.png", 1)
    save(tmp_path / "pets/val/cat/1.png", 2)
    assert shades(open_source(str(tmp_path / "pets"))) == [1]
    assert shades(open_source(str(tmp_path / "pets"), split="test")) == [2]
    save(tmp_path / "vehicles/train/1.png")
    save(tmp_path / "vehicles/bus/1.png")
    assert open_source(str(tmp_path / "vehicles")).summary().classes == ["bus", "train"]


def test_a_folder_grows_without_decoding_anything_twice(tmp_path):
    source = open_source(str(tmp_path))
    assert shades(source) == []
    first = tmp_path / "dog/1.bmp"
    save(first, 1)
    assert shades(source) == [1]
    written = first.stat().st_mtime_ns
    save(first, 99)
    os.utime(first, ns=(written, written))
    encoded = io.BytesIO()
    Image.new("L", (8, 8), 2).save(encoded, "BMP")
    (tmp_path / "dog/0.bmp").write_bytes(encoded.getvalue()[:-20])
    for folder in (tmp_path, first.parent):
        os.utime(folder, (0, 0))
    assert shades(source) == [1]
    assert source.load(SCHEMA) is source.load(SCHEMA)
    (tmp_path / "dog/0.bmp").write_bytes(encoded.getvalue())
    assert shades(source) == [1, 2]


@pytest.mark.parametrize(
    ("file", "message"), [("emu/1.png", "the class 'emu' is not one"), ("1.png", "has no class")]
)
def test_an_image_needs_a_known_class(tmp_path, file, message):
    save(tmp_path / file)
    with pytest.raises(TrisaFedError, match=f"1.png:? {message}"):
        open_source(str(tmp_path)).load(SCHEMA)
