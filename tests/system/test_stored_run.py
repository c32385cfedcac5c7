"""A state folder of format 1, as a killed server left it, which every later release must open.

In round t its clients moved each weight by 1.5/t on average. The values here were worked out from
that by the formulas of Adam and of the moving average.
"""

import json
import shutil
from contextlib import closing

import pytest
from safetensors.torch import load_file

from tests.fixtures.make_run import build, training
from tests.harness import ROOT
from trisafed.common.configuration import flatten
from trisafed.common.errors import Unauthorized
from trisafed.server.export import export
from trisafed.server.network.access import Access
from trisafed.server.status import read_status
from trisafed.server.storage.database import Database


@pytest.fixture
def state(lab):
    return shutil.copytree(ROOT / "tests/fixtures/format-1", lab.folder / "state")


def assert_holds(weights, moved, mean, rounds):
    assert weights["w"].tolist() == pytest.approx([1 + moved, 2 + moved, 3 + moved], abs=1e-5)
    assert weights["wide"].tolist() == pytest.approx([moved] * 128, abs=1e-5)
    assert weights["mean"].tolist() == pytest.approx([mean] * 2, abs=1e-5)
    assert weights["frozen"].tolist() == [1, 1]
    assert weights["steps"].item() == 2**53 + 1 + rounds


@pytest.mark.parametrize(
    ("which", "moved", "mean", "rounds"),
    [("last", 1.321764, 4.227273, 3), ("best", 0.923028, 2.863636, 2)],
)
def test_it_exports(lab, state, which, moved, mean, rounds):
    assert export(state, lab.folder / "out.safetensors", which) == rounds
    assert_holds(load_file(lab.folder / "out.safetensors"), moved, mean, rounds)
    assert read_status(state)["round"] == 3


def test_it_resumes_with_its_open_round_moments_and_average(lab, state):
    with closing(Database(state)) as database:
        stored = flatten(database.get("settings"))  # defaults may have changed since
    settings = {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in stored.items()
        if not key.startswith(("server.", "stop."))
    }
    server = lab.server(build, "--rounds", 4, settings=settings)
    assert_holds(server.client("b", build, training(2, 4)).result(), 1.698617, 5.590909, 4)
    assert [share["client"] for share in server.rounds()[3]["shares"]] == ["a", "b"]


def test_its_invites_stand(state):
    with closing(Access(state)) as access:
        assert access.identify("secret-of-clinic", "")[0] == "clinic"
        assert access.identify("secret-of-fleet", "1" * 32)[0] == "fleet-1"
        with pytest.raises(Unauthorized, match="has enrolled all"):
            access.identify("secret-of-fleet", "2" * 32)
        with pytest.raises(Unauthorized, match="revoked"):
            access.identify("secret-of-gone", "")
