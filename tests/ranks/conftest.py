import pytest

from tests.ranks.harness import Launcher


@pytest.fixture
def ranks(tmp_path):
    with Launcher(tmp_path) as launcher:
        yield launcher
