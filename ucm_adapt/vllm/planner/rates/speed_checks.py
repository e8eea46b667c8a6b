"""Decides when to read from a link that does not pay, since nothing else shows its recovery."""

from __future__ import annotations

import time
from collections.abc import Callable

# A check that is a prefetch delays no request, but it takes the link from other servers. So the
# pause after it is a multiple of its time, within these bounds.
_PREFETCH_PAUSE = 5
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 60.0
# A check that is a load delays its request, so these take at most a fiftieth of the time.
_LOAD_PAUSE = 50
_SHORTEST_LOAD_PAUSE_S = 10.0


class SpeedChecks:
    """With a memory tier a check is a prefetch, and otherwise a load that may soon be ended."""

    def __init__(self, are_prefetches: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self.are_prefetches = are_prefetches
        self._clock = clock
        self._due_at: float | None = None  # None until a load is declined

    def is_due(self) -> bool:
        """Ask this when a load is about to be declined, and the link is idle."""
        if self._due_at is None:
            self._due_at = self._clock() + (0 if self.are_prefetches else _SHORTEST_LOAD_PAUSE_S)
        return self._clock() >= self._due_at

    def on_started(self, seconds: float) -> None:
        """A speed check has started, which will take about so long."""
        if self.are_prefetches:
            pause = min(max(_PREFETCH_PAUSE * seconds, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        else:
            pause = max(_LOAD_PAUSE * seconds, _SHORTEST_LOAD_PAUSE_S)
        self._due_at = self._clock() + pause
