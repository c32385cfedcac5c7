import pytest

from tests.simulator.parts import SMALL


@pytest.fixture
def small(tmp_path):
    (path := tmp_path / "small.toml").write_text(SMALL)
    return path
