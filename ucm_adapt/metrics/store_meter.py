"""Brings what a store's stages count, and its health, into a metrics."""

from __future__ import annotations

import secrets
import time

from ucm_adapt.metrics import catalogue
from ucm_adapt.metrics.accumulator import Metrics
from ucm_adapt.store import StageStats, Store

_INTERVAL_S = 1.0


class StoreMeter:
    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store = store
        self._metrics = metrics
        self._source = secrets.token_hex(4)
        self._before: dict[str, StageStats] = {}
        self._due = 0.0

    def read_if_due(self) -> None:
        """For every step of an engine: reads if anything else has happened, or once a second."""
        if self._metrics or time.monotonic() >= self._due:
            self.read()

    def read(self) -> None:
        """Adds what has changed since the last reading."""
        self._due = time.monotonic() + _INTERVAL_S
        self._metrics.set(catalogue.STATE, self._source, int(self._store.health().state))
        stages = self._store.stats()
        for stage, now in stages.items():
            if now != (before := self._before.get(stage, StageStats())):
                self._add(stage, before, now)
            if stage in catalogue.HEALTH:
                self._metrics.set(catalogue.HEALTH[stage], self._source, 1 - now.stalled)
        self._before = stages

    def _add(self, stage: str, before: StageStats, now: StageStats) -> None:
        for field, metric in catalogue.TIERS[stage]._asdict().items():
            if metric in catalogue.COUNTERS:
                self._metrics.add(metric, getattr(now, field) - getattr(before, field))
            elif getattr(now, field) or stage == "cache":  # of a shared tier, 0 means unknown
                self._metrics.set(metric, self._source, getattr(now, field))
        if stage == "cache":
            asked = now.lookup_blocks - before.lookup_blocks
            self._metrics.add(
                catalogue.CACHE_MISSES, asked - (now.lookup_hits - before.lookup_hits)
            )
