"""The `ucm:` metrics, for any engine. docs/metrics.md is their manual.

`catalogue` declares every metric. A `Metrics` object accumulates what happens in one process:
`accounting` adds finished transfers to it, and a `StoreMeter` adds what the store's stages count.
`Metrics.take` returns a `Snapshot` of plain values, which an `Exporter` puts into Prometheus, in
the same process or in another:

    metrics = Metrics()
    meter, exporter = StoreMeter(store, metrics), Exporter(["model_name"])
    exporter.announce(["qwen"])
    metrics.count_load(blocks=8, size=1 << 20, seconds=0.004)
    meter.read()
    if snapshot := metrics.take():
        exporter.export(snapshot, ["qwen"])
"""

from ucm_adapt.metrics.accumulator import Metrics, Snapshot
from ucm_adapt.metrics.exporter import Exporter
from ucm_adapt.metrics.store_meter import StoreMeter

__all__ = ["Exporter", "Metrics", "Snapshot", "StoreMeter"]
