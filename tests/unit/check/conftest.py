import pytest

from tests.unit.check.synthetic import Bench


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
