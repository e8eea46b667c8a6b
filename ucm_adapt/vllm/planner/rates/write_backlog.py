"""Finds the saves that storage would not get to in time.

Storage writes saves in order. If it is slower than prefill, every save would wait until just before
its deadline, and leave a few blocks after a gap. So the newest saves are given up instead, and what
is stored of each prompt is a whole prefix.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

# Storage is behind once a save has waited this long. A step or two of waiting is normal.
BEHIND_S = 2.0
# Storage is given as many saves as it can write in this share of their timeout.
_HORIZON = 1 / 3
# An engine that takes no steps hears of no writes, so a longer pause between steps counts as this.
_LONGEST_STEP_S = 1.0


class _Queued(NamedTuple):
    blocks: int
    deadline: float  # by the clock
    since: float  # in the time of the engine's steps
    written_before: int  # the blocks that had been written when it was queued


class WriteBacklog:
    """Keeps the pending saves to what storage can write well within their `timeout_s`."""

    def __init__(
        self, timeout_s: float, in_flight_blocks: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._timeout_s = timeout_s
        self._in_flight_blocks = in_flight_blocks
        self._clock = clock
        self._queue: dict[int, _Queued] = {}  # by save id, in order
        self._queued_blocks = self._written_blocks = 0
        self._now, self._last_step = 0.0, clock()

    @property
    def is_behind(self) -> bool:
        return self._limit() < float("inf")

    def has_room(self, blocks: int) -> bool:
        return self._queued_blocks + blocks <= self._limit()

    def has_expired(self, save_id: int) -> bool:
        return save_id in self._queue and self._clock() >= self._queue[save_id].deadline

    def add(self, save_id: int, blocks: int) -> None:
        if not self._queue:
            self._last_step = self._clock()
        deadline = self._clock() + self._timeout_s
        self._queue[save_id] = _Queued(blocks, deadline, self._now, self._written_blocks)
        self._queued_blocks += blocks

    def remove(self, save_id: int, written_blocks: int = 0) -> None:
        """The save has ended, or is being cancelled."""
        if (queued := self._queue.pop(save_id, None)) is not None:
            self._queued_blocks -= queued.blocks
        self._written_blocks += written_blocks

    def excess(self) -> list[int]:
        """The ids of the saves to give up, newest first. Call this in every step."""
        if not self._queue:
            return []
        before, self._last_step = self._last_step, self._clock()
        self._now += min(self._last_step - before, _LONGEST_STEP_S)
        too_many, excess = self._queued_blocks - self._limit(), []
        for save_id in reversed(self._queue):
            if too_many <= 0:
                break
            too_many -= self._queue[save_id].blocks
            excess.append(save_id)
        return excess

    def _limit(self) -> float:
        """The most blocks that may be pending. The oldest save is never too many."""
        oldest = next(iter(self._queue.values()), None)
        if oldest is None or (waited := self._now - oldest.since) < BEHIND_S:
            return float("inf")
        # Storage has had work since the oldest save was queued, and has done no more than this.
        at_most = self._written_blocks - oldest.written_before + oldest.blocks
        rate = (at_most + self._in_flight_blocks) / waited
        return max(rate * _HORIZON * self._timeout_s, oldest.blocks)
