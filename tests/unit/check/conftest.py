import pytest

from tests.unit.check.synthetic import Workspace


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)
