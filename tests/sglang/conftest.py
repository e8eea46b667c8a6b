"""The fixtures that the scenarios in `tests/scenarios` need of an engine."""

import pytest

from tests.sglang.launching import serve


@pytest.fixture
def launch():
    return serve


@pytest.fixture
def reset_cache():
    return lambda server: server.flush()
