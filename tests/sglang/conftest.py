import pytest

from tests.sglang.launching import serve


@pytest.fixture
def launch():
    return serve


@pytest.fixture
def forget():
    return lambda server: server.flush()
