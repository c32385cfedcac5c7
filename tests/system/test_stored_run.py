"""State folders as killed servers left them, which every later release must open.

In round t of format-1, clients moved each weight by 1.5/t on average. The values here were worked
out from that by the formulas of Adam and of the moving average.
"""

import shutil
from contextlib import closing

import numpy as np
import pytest
from safetensors.torch import load_file

from tests.fixtures.make_run import SETTINGS, build, matrix, push_diagonal, training, vector
from tests.harness import ROOT
from tests.raw_client import RawClient
from trisafed.client import Client
from trisafed.common.errors import Unauthorized
from trisafed.server.export import export
from trisafed.server.network.access import Access
from trisafed.server.observing.status import read_status
from trisafed.server.steering import give_order
from trisafed.server.storage.database import Database
from trisafed.server.storage.folder import Folder
from trisafed.server.storage.run import Run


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
    server = lab.server(build, "--rounds", 4, settings=SETTINGS)  # as it was started
    assert_holds(server.client("b", build, training(2, 4)).result(), 1.698617, 5.590909, 4)
    assert [share["client"] for share in server.rounds()[3]["shares"]] == ["a", "b"]


@pytest.mark.parametrize("migrated", [False, True])
def test_its_invites_stand(state, migrated):
    with closing(Access(state, create=migrated)) as access:
        assert access.check().address == "127.0.0.1:50051"
        assert access.identify("secret-of-clinic", "")[0] == "clinic"
        assert access.identify("secret-of-fleet", "1" * 32)[0] == "fleet-1"
        with pytest.raises(Unauthorized, match="has enrolled all"):
            access.identify("secret-of-fleet", "2" * 32)
        with pytest.raises(Unauthorized, match="revoked"):
            access.identify("secret-of-gone", "")


# Whitening raises the weak direction by √((1 + 1/32²) / (1/4² + 1/32²)).
WHITENED = np.array([4, (1025 / 65) ** 0.5])


def diagonal(server):
    return server.exported()["w"].diagonal().numpy()


def test_a_run_goes_on_with_todays_defaults_but_no_other_change(lab):
    shutil.copytree(ROOT / "tests/fixtures/format-1-defaults", lab.folder / "state")
    refused = lab.server(matrix, settings={"optimizer.name": "fedadam"})
    assert "optimizer.name was 'fedavg' and is now 'fedadam'" in refused.error()
    server = lab.server(matrix)
    server.wait_for_log("today's defaults: .*optimizer.name was 'fedavg' and is now 'whitened'")
    server = server.restart("--rounds", 2)  # by now it has today's format
    client = RawClient(server.address, "a", matrix())
    assert push_diagonal(client, client.task()) == 2
    assert client.receive().finish.round == 2
    # A plain step, then a whitened one with half as much again for momentum. The average lags by
    # 1/11 of that.
    assert diagonal(server) == pytest.approx([4, 1] + WHITENED * 1.5 * 10 / 11, rel=1e-5)


def test_format_2_resumes_paused_with_its_open_round_and_kept_versions(lab):
    shutil.copytree(ROOT / "tests/fixtures/format-2", lab.folder / "state")
    server, step = lab.server(matrix), WHITENED
    client = RawClient(server.address, "a", matrix())
    assert [closed["restores"] for closed in server.rounds()] == [None, None, None, 2]
    assert diagonal(server) == pytest.approx(step * (2 - 1 / 11), rel=1e-5)
    assert give_order(server.state, "resume") == "The run is resumed after round 4."
    assert client.task().round == 6
    # The third step has a momentum of 2/3, and the average keeps 4/14 of its lag.
    lag = (1 / 11 + 5 / 3) * 4 / 14
    assert diagonal(server) == pytest.approx(step * (2 + 5 / 3 - lag), rel=1e-5)
    give_order(server.state, "rollback", 1)
    assert diagonal(server) == pytest.approx(step, rel=1e-5)


def test_what_format_2_held_back_of_a_late_update_counts_once(lab):
    state = shutil.copytree(ROOT / "tests/fixtures/format-2-late", lab.folder / "state")
    # Round 3 gave a late 4 the weight √2 beside a fresh 0. Rounds 2 and 5 took half of a 2.
    whole = 1 + 2 / 2 + 4 * 2**0.5 / (1 + 2**0.5) + 2 / 2
    for _ in range(2):  # as it was stored, and as it is migrated
        with closing(Database(state, read_only=True)) as database:
            assert Run.load(Folder(state), database).model.weights[0] == pytest.approx(whole)
            assert [closed["damping"] for closed in database.rounds()] == [1, 0.5, 1, 1, 0.5]
        server = lab.server(vector, "--keep-serving")
        assert server.address
        server.kill()
    server, model = lab.server(vector), vector()
    for task in Client(model=model, **server.access("a")):
        assert model.w[0].item() == pytest.approx(whole, rel=1e-4)
        if task.round == 8:
            break
        task.submit(examples=1)


def test_format_3_resumes_with_its_momentum(lab):
    shutil.copytree(ROOT / "tests/fixtures/format-3", lab.folder / "state")
    # The rounds' changes were 1, 2, √2, 0 and 1, and momentum added 0, 1, 1.609, 1.207 and 1.655.
    weights = []
    server, model = lab.server(vector), vector()
    for task in Client(model=model, **server.access("a")):
        weights.append(model.w[0].item())
        task.submit(examples=1)
        if task.round == 7:
            break
    assert weights == pytest.approx([10.88613, 10.88613 + 0.75 * 1.65533], rel=1e-3)
