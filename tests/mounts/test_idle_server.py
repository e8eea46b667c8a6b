"""An idle vLLM server notices that its mount has gone, and reports it in its metrics."""

import functools

import pytest

from tests.scenarios.lost_mount import LostMount, await_gauges


@pytest.fixture
def reset_cache():
    """The server runs without a prefix cache of its own."""
    return lambda server: None


@pytest.fixture
def launch(launch, monkeypatch):
    """Launch with worker processes, and with vLLM's development routes, which include /pause."""
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    return functools.partial(launch, ranks=2)


class TestLostMount(LostMount):
    def check_after_recovery(self, server, mount):
        """Pause the engine, which then takes no step at all, and unmount."""
        server.post("/pause", {}).close()
        mount.unmount()
        assert await_gauges(server, state=2, health=0)
