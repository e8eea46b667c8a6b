import pytest

from tests.cpu_engines.fixtures import model, model_of, store  # noqa: F401
from tests.sglang.launching import serve


@pytest.fixture
def launch():
    return serve


@pytest.fixture
def forget():
    return lambda server: server.flush()
