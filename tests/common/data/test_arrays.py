import functools
import gzip
import hashlib
import http.server
import io
import tarfile
import threading
import zipfile

import numpy as np
import pytest
import torch

from trisafed.common.data.downloads import Download
from trisafed.common.data.schema import agree
from trisafed.common.data.sources import open_source, read_inputs
from trisafed.common.errors import TrisaFedError

IDX = {
    "train-images-idx3-ubyte": bytes([0, 0, 8, 3, *[0, 0, 0, 1] * 2, 0, 0, 0, 2, 0, 255]),
    "train-labels-idx1-ubyte": bytes([0, 0, 8, 1, 0, 0, 0, 1, 7]),
}


@pytest.mark.parametrize(("split", "each"), [("train", 600), ("test", 100)])
def test_the_sample_is_balanced(split, each):
    source = open_source("sample", split=split)
    examples = source.load(None)
    assert examples.inputs.shape == (10 * each, 1, 28, 28)
    assert examples.targets.bincount().tolist() == [each] * 10
    assert source.summary() is None
    assert source.load(None) is examples


def test_a_plain_idx_folder(tmp_path):
    for name, data in IDX.items():
        (tmp_path / name).write_bytes(data)
    image, label = open_source(str(tmp_path)).load(None)[0]
    assert (image.tolist(), label) == ([[[0, 1]]], 7)


def test_an_npz_is_read_again_once_it_is_complete(tmp_path):
    path = tmp_path / "d.npz"
    np.savez(path, x_train=np.zeros((1, 8, 6, 3), np.uint8), y_train=[[3]])
    source = open_source(str(path))
    first = source.load(None)
    assert (first.inputs.shape, first.targets.tolist()) == ((1, 3, 8, 6), [3])
    path.write_bytes(b"PK")
    assert source.load(None) is first
    np.savez(path, X=np.zeros((2, 2)), y=[0.5, 1.5])
    assert source.load(None).targets.tolist() == [0.5, 1.5]


def test_npz_sites_agree_on_worded_labels(tmp_path):
    np.savez(tmp_path / "d.npz", x=[[1.0], [2.0]], y=["dog", "Cat"])
    source = open_source(str(tmp_path / "d.npz"))
    schema = agree({"north": source.summary()}, classes=["ant"])
    assert source.load(schema).targets.tolist() == [2, 1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [1.0], "z": [1]}, "no array 'y', only x, z"),
        ({"x": [1.0, np.nan], "y": [0, 1]}, "input 1 is NaN"),
        ({"x": [1.0], "y": [0, 1]}, "do not match"),
        ({"x": [1.0], "y": np.array([{}])}, "allow_pickle=False"),
    ],
)
def test_a_bad_npz_is_explained(tmp_path, arrays, message):
    np.savez(tmp_path / "d.npz", **arrays)
    with pytest.raises(TrisaFedError, match=message):
        open_source(str(tmp_path / "d.npz")).load(None)


def test_factories(tmp_path, monkeypatch):
    (tmp_path / "my_data.py").write_text("pair = lambda: ([[1, 2]], [3])\nwrong = lambda: 5\n")
    monkeypatch.syspath_prepend(tmp_path)
    inputs, target = open_source("my_data:pair").load(None)[0]
    assert (inputs.tolist(), inputs.dtype, target) == ([1, 2], torch.float32, 3)
    with pytest.raises(TrisaFedError, match="must return a torch Dataset"):
        open_source("my_data:wrong")


def test_a_mistyped_spec_or_a_missing_label_is_explained(tmp_path):
    with pytest.raises(TrisaFedError, match="no file or folder 'smaple'"):
        open_source("smaple")
    (tmp_path / "t.csv").write_text("x,y\n")
    with pytest.raises(TrisaFedError, match="--label COLUMN"):
        open_source(str(tmp_path))


@pytest.fixture
def publish(tmp_path, monkeypatch):
    for variable in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)

    def put(files):
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
        checksums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        return Download("set", f"http://127.0.0.1:{server.server_port}/", checksums)

    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield put
        server.shutdown()


def test_a_download_is_checked_and_kept(publish, tmp_path):
    files = {f"{name}.gz": gzip.compress(data) for name, data in IDX.items()}
    download = publish(files)
    labels = tmp_path / "train-labels-idx1-ubyte.gz"
    labels.write_bytes(b"damaged")
    with pytest.raises(TrisaFedError, match="does not match the known hash"):
        download.open("train")
    labels.write_bytes(files[labels.name])
    download.open("train")
    labels.unlink()
    assert download.open("train").load(None).targets.tolist() == [7]


def test_a_cifar_archive(publish):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, label in [("data_batch_1", 4), ("test_batch", 5), ("data_batch_2", 6)]:
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = 3073
            archive.addfile(member, io.BytesIO(bytes([label] + [255] * 1024 + [0] * 2048)))
    download = publish({"cifar.tar.gz": packed.getvalue()})
    images, labels = download.open("train").load(None)[:]
    assert (images[0].mean((1, 2)).tolist(), labels.tolist()) == ([1, 0, 0], [4, 6])
    assert download.open("test").load(None).targets.tolist() == [5]


@pytest.mark.parametrize(("dtype", "shape"), [("<f8", (5 * 2**27,)), ("|u1", (2**29, 3))])
def test_an_array_that_would_inflate_too_far_is_refused_unread(tmp_path, dtype, shape):
    np.savez(path := tmp_path / "d.npz", y=[0])
    with zipfile.ZipFile(path, "a") as archive, archive.open("x.npy", "w") as member:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(TrisaFedError, match=r"'x' of shape .* would take over 4 GiB"):
        open_source(str(path)).load(None)


def test_so_is_an_idx_file(tmp_path):
    for name, data in IDX.items():
        (tmp_path / name).write_bytes(gzip.compress(data.replace(b"\0\0\0\1", b"\0\1\0\0")))
    with pytest.raises(TrisaFedError, match=r"\(65536, 65536, 2\) would take over 4 GiB"):
        open_source(str(tmp_path)).load(None)


def test_bytes_and_wider_integers_do_not_pass_for_each_other(tmp_path):
    sources = {}
    for dtype in ("uint8", "int64", "float32"):
        np.savez(tmp_path / f"{dtype}.npz", x=np.ones((2, 1, 4, 4), dtype), y=["a", "b"])
        sources[dtype] = open_source(str(tmp_path / f"{dtype}.npz"))
    with pytest.raises(TrisaFedError, match=r"bytes at 'uint8', .* wider integers at 'int64'"):
        agree({name: source.summary() for name, source in sources.items()})
    schema = agree({name: sources[name].summary() for name in ("uint8", "float32")})
    assert len(sources["uint8"].load(schema)) == len(sources["float32"].load(schema)) == 2
    for read in (sources["int64"].load, functools.partial(read_inputs, tmp_path / "int64.npz")):
        with pytest.raises(TrisaFedError, match="wider integers, but the run's are bytes"):
            read(schema)
