import subprocess

from tests.harness import ROOT


def test_the_committed_stubs_are_those_of_the_proto_file(tmp_path):
    subprocess.run(
        ["make", "stubs", f"STUBS={tmp_path}"], cwd=ROOT, check=True, capture_output=True
    )
    for name in ("federation_pb2.py", "federation_pb2.pyi"):
        path = f"trisafed/common/proto/{name}"
        assert (tmp_path / path).read_text() == (ROOT / "common" / path).read_text()
