"""The `ucm:` metrics, for any engine. docs/metrics.md is their manual.

A `Metrics` gathers what happens, a `StoreMeter` adds what a store's stages count, and an `Exporter`
puts what is taken from a metrics into Prometheus, in the same process or another:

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
