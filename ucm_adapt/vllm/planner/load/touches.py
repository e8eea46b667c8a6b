"""Counts a hit that is not loaded as a use of its chunks, so that the store keeps them."""

from __future__ import annotations

import time

from ucm_adapt.vllm.messages import Hint
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.request_state import RequestState


class Touches:
    """Collects the chunks that the next plan has the workers touch."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._planned: list[Hint] = []

    def add_local_hit(self, request: RequestState) -> None:
        """The hottest prefixes hit in vLLM's own cache, and would otherwise be evicted first."""
        chain = request.chain
        chain.extend(request.inputs.tokens, request.local_hit // chain.unit)
        if not (hit := self._groups.align_down(min(request.local_hit, chain.tokens))):
            return
        for group in self._groups:
            run = request.block_run(group, group.needed_blocks(hit), [], request.used_at_ns)
            self._planned.append(Hint(request.id, run))

    def add_declined_hit(self, request: RequestState) -> None:
        """The store would otherwise evict this hit before what is saved after it."""
        if (lookup := request.lookup.best) is not None:
            for group in self._groups:
                run = lookup.run(group.index, group.needed_blocks(lookup.hit), [], time.time_ns())
                self._planned.append(Hint(request.id, run))

    def take(self) -> list[Hint]:
        """The touches that were added since the last call."""
        planned, self._planned = self._planned, []
        return planned
