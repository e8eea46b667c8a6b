"""Puts snapshot into `prometheus_client`, which every engine brings, in either of its modes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ucm_adapt.metrics import catalogue
from ucm_adapt.metrics.accumulator import Snapshot

_Kind = Callable[..., Any]


class Exporter:
    """In multiprocess mode, build it once `PROMETHEUS_MULTIPROC_DIR` is set."""

    def __init__(self, labels: Sequence[str], kinds: Mapping[_Kind, _Kind] | None = None) -> None:
        """`kinds` has an engine's replacements for `Counter`, `Gauge` and `Histogram`."""
        from prometheus_client import Counter, Gauge, Histogram

        def register(kind: _Kind, name: str, meaning: str, **options: object) -> Any:
            return _register((kinds or {}).get(kind, kind), name, meaning, tuple(labels), **options)

        self._counters = {
            name: register(Counter, name, meaning) for name, meaning in catalogue.COUNTERS.items()
        }
        self._histograms = {
            name: register(Histogram, name, meaning, buckets=buckets)
            for name, (meaning, buckets) in catalogue.HISTOGRAMS.items()
        }
        self._gauges = {
            name: register(Gauge, name, meaning, multiprocess_mode="mostrecent")
            for name, (meaning, _) in catalogue.GAUGES.items()
        }

    def announce(self, values: Sequence[object]) -> None:
        """Start these labels' counts at 0, or `rate` would miss the first of each.

        A gauge appears with its first reading: a health of 0 would be a false alarm.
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
            _, fold = catalogue.GAUGES[name]
            self._gauges[name].labels(*values).set(fold(levels.values()))


@functools.cache
def _register(kind: _Kind, name: str, meaning: str, labels: tuple[str, ...], **options: Any) -> Any:
    """Once in a process: a second engine there would be refused the same names."""
    return kind(name=catalogue.PREFIX + name, documentation=meaning, labelnames=labels, **options)
