"""Our snapshot in vLLM's connector stats, which take them from the scheduler to `/metrics`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from ucm_adapt.config import read_mapping
from ucm_adapt.metrics import Exporter, Snapshot, catalogue

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_LOGGED = {
    "loaded blocks": catalogue.LOAD_BLOCKS,
    "saved blocks": catalogue.SAVE_BLOCKS,
    "dropped saves": catalogue.DROPPED_BLOCKS,
    "recomputed blocks": catalogue.RECOMPUTED_BLOCKS,
}


@dataclass
class Stats(KVConnectorStats):
    """`data` has `Snapshot`, or nothing."""

    def __getitem__(self, key: str) -> Any:
        """An older MultiConnector takes us for our serialised form, even in the same process."""
        return vars(self)[key]

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> Stats:
        """Only vLLM's periodic log line adds stats up, and that line shows only counters."""
        counts = dict(self.data.get("counts", {}))
        for name, amount in other.data.get("counts", {}).items():
            counts[name] = counts.get(name, 0) + amount
        return stats_of(Snapshot(counts=counts, samples={}, levels={}))

    def reduce(self) -> dict[str, int | float]:
        counts = self.data.get("counts", {})
        return {label: counts.get(name, 0) for label, name in _LOGGED.items()}


def stats_of(data: Snapshot | dict[str, Any] | None) -> Stats:
    return Stats(data=dict(data or {}))


class PromMetrics(KVConnectorPromMetrics):
    """In the API server, once for all the engines and all of a `MultiConnector`'s children."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._kinds = metric_types
        self._exporter: Exporter | None = None
        if read_mapping(vllm_config.kv_transfer_config.kv_connector_extra_config).enable_metrics:
            self._start()
        # MultiConnector finds the class of a child's stats in the registry alone, or raises.
        if "UCMConnector" not in KVConnectorFactory._registry:
            KVConnectorFactory.register_connector(
                name="UCMConnector", module_path="ucm_adapt.vllm", class_name="UCMConnector"
            )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        exporter = self._exporter or self._start()  # for a later child than the one that we saw
        exporter.export(
            cast(Snapshot, transfer_stats_data), self.per_engine_labelvalues[engine_idx]
        )

    def _start(self) -> Exporter:
        self._exporter = Exporter(self._labelnames, self._kinds)
        for values in self.per_engine_labelvalues.values():
            self._exporter.announce(values)
        return self._exporter
