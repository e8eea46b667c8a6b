"""Copies a store's health, and what its stages count, into the metrics."""

from __future__ import annotations

import secrets
import time

from ucm_adapt.metrics import catalogue
from ucm_adapt.metrics.accumulator import Metrics
from ucm_adapt.store import CollectorStats, StageStats, Store

_INTERVAL_S = 1.0


class StoreMeter:
    """Polls one store. The stages keep running totals, so each reading adds the difference."""

    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store = store
        self._metrics = metrics
        self._source = secrets.token_hex(4)  # keeps this store's gauges apart from other ranks'
        self._previous: dict[str, StageStats] = {}
        self._collected = CollectorStats()
        self._due = 0.0

    def read_if_due(self) -> None:
        """Reads the store if there are other metrics to export, and otherwise once a second.

        This is cheap enough to call in every step of an engine.
        """
        if self._metrics or time.monotonic() >= self._due:
            self.read()

    def read(self) -> None:
        """Adds what has changed since the last reading."""
        self._due = time.monotonic() + _INTERVAL_S
        self._metrics.set(catalogue.STATE, self._source, int(self._store.health().state))
        stages = self._store.stats()
        for stage, now in stages.items():
            if now != (before := self._previous.get(stage, StageStats())):
                self._add(stage, before, now)
            if stage in catalogue.HEALTH:
                self._metrics.set(catalogue.HEALTH[stage], self._source, 1 - now.stalled)
        self._previous = stages
        if (collected := self._store.collector_stats()) != self._collected:
            self._add_collected(self._collected, collected)
            self._collected = collected

    def _add_collected(self, before: CollectorStats, now: CollectorStats) -> None:
        self._metrics.add(catalogue.EVICTED_FILES, now.evicted_files - before.evicted_files)
        self._metrics.add(catalogue.EVICTED_BYTES, now.evicted_bytes - before.evicted_bytes)
        self._metrics.add(catalogue.EXPIRED_FILES, now.expired_files - before.expired_files)
        if now.limit_bytes:
            self._metrics.set(catalogue.LIMIT_BYTES, self._source, now.limit_bytes)

    def _add(self, stage: str, before: StageStats, now: StageStats) -> None:
        for field, metric in catalogue.TIERS[stage]._asdict().items():
            if metric in catalogue.COUNTERS:
                self._metrics.add(metric, getattr(now, field) - getattr(before, field))
            # A storage tier reports a size of 0 if it does not know the size.
            elif getattr(now, field) or stage == "cache":
                self._metrics.set(metric, self._source, getattr(now, field))
        if stage == "cache":
            looked_up = now.lookup_blocks - before.lookup_blocks
            found = now.lookup_hits - before.lookup_hits
            self._metrics.add(catalogue.CACHE_MISSES, looked_up - found)
