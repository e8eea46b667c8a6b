"""Puts snapshots into `prometheus_client`, which every engine already depends on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ucm_adapt.metrics import catalogue
from ucm_adapt.metrics.accumulator import Snapshot

_Kind = Callable[..., Any]


class Exporter:
    """Registers every metric of the catalogue, and updates the metrics from snapshots.

    It works in the client's multiprocess mode too. There, `PROMETHEUS_MULTIPROC_DIR` has to be set
    before the exporter is built.
    """

    def __init__(self, labels: Sequence[str], kinds: Mapping[_Kind, _Kind] | None = None) -> None:
        """`labels` are the labels' names, for which `announce` and `export` take the `values`.

        `kinds` maps `Counter`, `Gauge` and `Histogram` to the classes that the engine uses instead.
        """
        from prometheus_client import Counter, Gauge, Histogram

        def register(kind: _Kind, name: str, text: str, **options: object) -> Any:
            return _register((kinds or {}).get(kind, kind), name, text, tuple(labels), **options)

        self._counters = {
            name: register(Counter, name, text) for name, text in catalogue.COUNTERS.items()
        }
        self._histograms = {
            name: register(Histogram, name, text, buckets=buckets)
            for name, (text, buckets) in catalogue.HISTOGRAMS.items()
        }
        self._gauges = {
            name: register(Gauge, name, text, multiprocess_mode="mostrecent")
            for name, (text, _) in catalogue.GAUGES.items()
        }

    def announce(self, values: Sequence[object]) -> None:
        """Exports every counter and histogram as 0, or `rate` would miss its first increase.

        A gauge appears only with its first reading, since a health of 0 would be a false alarm.
        """
        for metric in (*self._counters.values(), *self._histograms.values()):
            metric.labels(*values)

    def export(self, snapshot: Snapshot, values: Sequence[object]) -> None:
        for name, amount in snapshot["counts"].items():
            self._counters[name].labels(*values).inc(amount)
        for name, samples in snapshot["samples"].items():
            histogram = self._histograms[name].labels(*values)
            for sample in samples:
                histogram.observe(sample)
        for name, levels in snapshot["levels"].items():
            _, aggregate = catalogue.GAUGES[name]
            self._gauges[name].labels(*values).set(aggregate(levels.values()))


@functools.cache
def _register(kind: _Kind, name: str, text: str, labels: tuple[str, ...], **options: Any) -> Any:
    """Registers a metric once in a process. Prometheus would refuse it to a second engine there."""
    return kind(name=catalogue.PREFIX + name, documentation=text, labelnames=labels, **options)
