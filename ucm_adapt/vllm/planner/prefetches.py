"""Has the workers read ahead for the requests that are next in the queue."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

from ucm_adapt.vllm.messages import Hint
from ucm_adapt.vllm.planner.loads import Loads
from ucm_adapt.vllm.planner.request_state import Tracked

# How many requests at the head of the queue have their blocks read ahead.
PREFETCH_AHEAD = 4


class Prefetches:
    def __init__(self, loads: Loads) -> None:
        self._loads = loads
        self._queued: dict[str, bool] = {}  # whether each has been prefetched; in order of arrival
        self._about_to_load: set[str] = set()

    def queue(self, request_id: str) -> None:
        self._queued[request_id] = False

    def skip(self, request_id: str) -> None:
        """In this step the request has waited only for us, so its load is as near as a read."""
        self._about_to_load.add(request_id)

    def drop(self, request_id: str) -> None:
        self._queued.pop(request_id, None)

    def take(self, requests: Mapping[str, Tracked]) -> list[Hint]:
        hints = []
        for request_id, done in itertools.islice(self._queued.items(), PREFETCH_AHEAD):
            if done or request_id in self._about_to_load:
                continue
            if (wanted := self._loads.prefetch(requests[request_id])) is not None:
                self._queued[request_id] = True
                hints += wanted
        self._about_to_load.clear()
        return hints
