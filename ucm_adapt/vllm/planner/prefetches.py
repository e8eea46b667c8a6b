"""Has the workers read files into their memory tiers for the requests that are next in line."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping

from ucm_adapt.vllm.messages import Hint
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.lookups import Lookups
from ucm_adapt.vllm.planner.request_state import RequestState

# How many requests at the front of the queue have their blocks prefetched.
PREFETCH_AHEAD = 4


class Prefetches:
    """Follows the waiting requests in their order of arrival, and prefetches for each once."""

    def __init__(self, lookups: Lookups, groups: Groups) -> None:
        self._lookups = lookups
        self._groups = groups
        self._is_prefetched: dict[str, bool] = {}  # by request id, in order of arrival
        self._about_to_load: set[str] = set()

    def add(self, request_id: str) -> None:
        self._is_prefetched[request_id] = False

    def remove(self, request_id: str) -> None:
        self._is_prefetched.pop(request_id, None)

    def skip_in_this_step(self, request_id: str) -> None:
        """vLLM would have admitted the request but for us, so its load is about to start anyway."""
        self._about_to_load.add(request_id)

    def take(self, requests: Mapping[str, RequestState]) -> list[Hint]:
        """The prefetches of this step."""
        hints = []
        for request_id, is_done in itertools.islice(self._is_prefetched.items(), PREFETCH_AHEAD):
            if is_done or request_id in self._about_to_load:
                continue
            if (wanted := self._blocks_to_read(requests[request_id])) is not None:
                self._is_prefetched[request_id] = True
                hints += wanted
        self._about_to_load.clear()
        return hints

    def _blocks_to_read(self, request: RequestState) -> list[Hint] | None:
        """The blocks of the hit that are only in storage, or None while the lookup runs."""
        if (lookup := request.lookup.current) is None:
            return []
        if not self._lookups.is_done(request, lookup):
            return None
        lookup = request.lookup.best or lookup
        hit, now = self._lookups.allowed_hit(request, lookup), time.time_ns()
        hints = []
        for group in self._groups:
            needed = group.needed_blocks(hit)
            in_engine = request.local_hit // group.block_tokens
            first = max(needed.start, in_engine, lookup.blocks_in_memory[group.index])
            if positions := range(first, needed.stop):
                hints.append(Hint(request.id, lookup.run(group.index, positions, [], now)))
        return hints
