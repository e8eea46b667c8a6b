"""The `ucm:` metrics, for any engine. docs/metrics.md is their manual.

A `Tally` gathers what happens, a `StoreMeter` adds what a store's stages count, and an `Exporter`
puts what is taken from a tally into Prometheus, in the same process or another:

    tally = Tally()
    meter, exporter = StoreMeter(store, tally), Exporter(["model_name"])
    exporter.announce(["qwen"])
    tally.count_load(blocks=8, size=1 << 20, seconds=0.004)
    meter.read()
    if figures := tally.take():
        exporter.export(figures, ["qwen"])
"""

from ucm_adapt.metrics.accumulator import Figures, Tally
from ucm_adapt.metrics.exporter import Exporter
from ucm_adapt.metrics.store_meter import StoreMeter

__all__ = ["Exporter", "Figures", "StoreMeter", "Tally"]
