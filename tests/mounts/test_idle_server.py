import functools

import pytest

from tests.scenarios.lost_mount import LostMount, shows


@pytest.fixture
def forget():
    """The server runs without a prefix cache of its own."""
    return lambda server: None


@pytest.fixture
def launch(launch, monkeypatch):
    """With worker processes, and the route that pauses."""
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    return functools.partial(launch, ranks=2)


class TestLostMount(LostMount):
    def go_on(self, server, mount):
        """A paused engine takes no step even for us."""
        server.post("/pause", {}).close()
        mount.unmount()
        assert shows(server, state=2, health=0)
