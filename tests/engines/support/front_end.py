"""The API server's part in reporting metrics, for an engine of the harness."""

import uuid

import msgspec
from prometheus_client import REGISTRY
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm


class FrontEnd:
    """Logs and exports stats as an API server does for the second of two data-parallel engines."""

    def __init__(self, template, kv_transfer, serialised=True):
        self._model, self._serialised = uuid.uuid4().hex, serialised
        labels = {engine: [self._model, str(engine)] for engine in range(2)}
        config = template.configure(kv_transfer, {})
        self._prometheus = KVConnectorProm(config, ["model_name", "engine"], labels)
        self.log = KVConnectorLogging(KVTransferConfig(**kv_transfer))

    def __call__(self, stats):
        if (data := stats.kv_connector_stats) is not None:
            if self._serialised:
                data = msgspec.msgpack.decode(msgspec.msgpack.encode(data))
            self.log.observe(data)
            self._prometheus.observe(data, 1)

    def value(self, name, engine=1):
        labels = {"model_name": self._model, "engine": str(engine)}
        return REGISTRY.get_sample_value(f"ucm:{name}", labels)

    def totals(self, *names):
        return [self.value(f"{name}_total") for name in names]
