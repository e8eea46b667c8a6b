"""The stuck-mount scenario, on a real vLLM server."""

import pytest

from tests.scenarios.stuck_mount import StuckMount


@pytest.fixture
def reset_cache():
    """The server runs without a prefix cache of its own."""
    return lambda server: None


class TestStuckMount(StuckMount):
    pass
