"""Follows the requests that vLLM holds in `WAITING_FOR_REMOTE_KVS` for a load of ours.

Such a request has blocks but does not run, and vLLM cannot preempt it. When its load ends, vLLM
promotes it to `WAITING` again, and it runs once it also has blocks for the rest of its prompt.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm.v1.request import RequestStatus

from ucm_adapt.vllm.planner.pool import NULL_BLOCK

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class RemoteKVWaits:
    """Knows each such request from the start of its load until it is about to run."""

    def __init__(self, engine: Scheduler) -> None:
        self._engine = engine
        self._requests: weakref.WeakSet[Request] = weakref.WeakSet()
        self._still_loading: set[str] = set()  # by id, also for requests that have been aborted

    @property
    def has_pending_loads(self) -> bool:
        """Whether a worker may still write to the blocks of one of these requests."""
        return bool(self._still_loading)

    def add(self, request: Request) -> None:
        self._requests.add(request)
        self._still_loading.add(request.request_id)

    def remove(self, request: Request) -> None:
        """The request is about to run."""
        self._requests.discard(request)

    def on_loads_ended(self, request_ids: Iterable[str]) -> None:
        self._still_loading.difference_update(request_ids)

    def must_yield(self, request: Request) -> bool:
        """Whether the request has to let another go first, or an idle engine would hang.

        vLLM stops admitting at the first waiting request that does not fit. With nothing running,
        no block is ever freed, so the waiting requests have to go in this order:

        1. Those whose load has ended and that hold its blocks. They need the fewest new blocks.
        2. Those whose load failed and that lost their blocks. They may fit only once the first end.
        3. New requests. They may fit only after the second run, for which vLLM reserves room.

        vLLM asks us only about requests of the second and third kind.
        """
        if self._engine.running or not self._requests:
            return False
        has_lost_its_load = request in self._requests
        other: Request
        for other in self._requests:
            if other.is_finished() or other.request_id in self._still_loading:
                continue
            is_promoted = other.status != RequestStatus.WAITING_FOR_REMOTE_KVS
            other_holds_blocks = other.num_computed_tokens > 0 or not is_promoted
            # The second kind yields to the first, and the third kind yields to the second.
            if other_holds_blocks == has_lost_its_load:
                return True
        return False

    def discard_load(self, request: Request) -> None:
        """Makes a request that waits for a load compute from its first token, in other blocks."""
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            # vLLM then takes the load for failed, and frees its blocks once it has ended.
            request.num_computed_tokens = 0
            self._engine.failed_recving_kv_req_ids.add(request.request_id)

    def restart_all(self) -> dict[str, list[int]]:
        """Makes every one of these requests compute from its first token.

        Returns the id of each restarted request, with the blocks that it still holds, if any.
        """
        engine, held = self._engine, {}
        request: Request
        for request in self._requests:
            request_id = request.request_id
            if request_id not in engine.requests or request.status == RequestStatus.RUNNING:
                continue
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                self.discard_load(request)
            elif request.num_computed_tokens and not request.is_finished():
                # Its load has ended, so its blocks can be freed at once.
                request.num_computed_tokens = 0
                engine.kv_cache_manager.free(request)
            elif request_id not in self._still_loading:
                continue
            tables = engine.kv_cache_manager.get_block_ids(request_id)
            held[request_id] = [block for table in tables for block in table if block != NULL_BLOCK]
        return held
