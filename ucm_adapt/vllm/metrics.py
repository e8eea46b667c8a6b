"""Carries our metrics from vLLM's scheduler to its `/metrics`, as vLLM's connector stats.

The scheduler wraps a snapshot in `Stats`. vLLM sends its data to the API server's process, where
`PromMetrics` exports it.
"""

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

# The counters that vLLM's periodic log line shows, under these labels.
_LOGGED = {
    "loaded blocks": catalogue.LOAD_BLOCKS,
    "saved blocks": catalogue.SAVE_BLOCKS,
    "dropped saves": catalogue.DROPPED_BLOCKS,
    "recomputed blocks": catalogue.RECOMPUTED_BLOCKS,
}


@dataclass
class Stats(KVConnectorStats):
    """vLLM's container for a connector's metrics. Its `data` is a `Snapshot`, or is empty."""

    def __getitem__(self, key: str) -> Any:
        """An older `MultiConnector` reads `stats["data"]` even if the stats were not serialised."""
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
    """Exports snapshots in the API server's process.

    vLLM builds one such object for all data-parallel engines, and for all the children of a
    `MultiConnector` that are of our class.
    """

    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._metric_types = metric_types
        self._exporter: Exporter | None = None
        if read_mapping(vllm_config.kv_transfer_config.kv_connector_extra_config).enable_metrics:
            self._start()
        # `MultiConnector` looks for the class of a child's stats only in vLLM's registry of
        # connectors, and raises if the child is not there.
        if "UCMConnector" not in KVConnectorFactory._registry:
            KVConnectorFactory.register_connector(
                name="UCMConnector", module_path="ucm_adapt.vllm", class_name="UCMConnector"
            )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        # The constructor saw one child's settings. Another child may have metrics turned on.
        exporter = self._exporter or self._start()
        exporter.export(
            cast(Snapshot, transfer_stats_data), self.per_engine_labelvalues[engine_idx]
        )

    def _start(self) -> Exporter:
        self._exporter = Exporter(self._labelnames, self._metric_types)
        for values in self.per_engine_labelvalues.values():
            self._exporter.announce(values)
        return self._exporter
