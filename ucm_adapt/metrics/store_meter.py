"""Brings what a store's stages count, and its health, into a tally."""

from __future__ import annotations

import secrets
import time

from ucm_adapt.metrics import catalogue
from ucm_adapt.metrics.tally import Tally
from ucm_adapt.store import StageStats, State, Store

_INTERVAL_S = 1.0


class StoreMeter:
    def __init__(self, store: Store, tally: Tally) -> None:
        self._store = store
        self._tally = tally
        self._source = secrets.token_hex(4)
        self._before: dict[str, StageStats] = {}
        self._due = 0.0

    def read_if_due(self) -> None:
        """For every step of an engine: reads if anything else has happened, or once a second."""
        if self._tally or time.monotonic() >= self._due:
            self.read()

    def read(self) -> None:
        """Adds what has changed since the last reading."""
        self._due = time.monotonic() + _INTERVAL_S
        stages, state = self._store.stats(), self._store.health().state
        for stage, now in stages.items():
            if now != (before := self._before.get(stage, StageStats())):
                self._add(stage, before, now)
        self._before = stages
        self._tally.set(catalogue.STATE, self._source, int(state))
        # A store has one health, so a tier has its own only where it is the one that can fail.
        if len(shared := [stage for stage in stages if stage in catalogue.HEALTH]) == 1:
            gauge = catalogue.HEALTH[shared[0]]
            self._tally.set(gauge, self._source, int(state is not State.STALLED))

    def _add(self, stage: str, before: StageStats, now: StageStats) -> None:
        for field, metric in catalogue.TIERS[stage]._asdict().items():
            if metric in catalogue.COUNTERS:
                self._tally.add(metric, getattr(now, field) - getattr(before, field))
            elif getattr(now, field) or stage == "cache":  # of a shared tier, 0 means unknown
                self._tally.set(metric, self._source, getattr(now, field))
        if stage == "cache":
            asked = now.lookup_blocks - before.lookup_blocks
            self._tally.add(catalogue.CACHE_MISSES, asked - (now.lookup_hits - before.lookup_hits))
