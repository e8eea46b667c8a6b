"""The fixture for tests of metrics, which tests/mooncake/servers uses too."""

import pytest
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from tests.engines.support.front_end import FrontEnd
from tests.engines.support.harness import ucm


@pytest.fixture
def start_with_metrics(start, template, store, monkeypatch):
    """Like `start`, but also returns the `FrontEnd` that receives the engine's stats."""
    monkeypatch.setattr(KVConnectorFactory, "_registry", dict(KVConnectorFactory._registry))

    def start_with_metrics(kv_transfer=None, serialised=True, **options):
        kv_transfer = kv_transfer or ucm(store, cache_buffer_capacity_gb=0.25)
        front = FrontEnd(template, kv_transfer, serialised)
        return start(kv_transfer=kv_transfer, on_stats=front, **options), front

    return start_with_metrics
