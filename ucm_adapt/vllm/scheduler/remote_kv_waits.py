"""Requests that hold blocks for a load of ours, and do not run yet. vLLM cannot preempt these."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING

from vllm.v1.request import RequestStatus

from ucm_adapt.vllm.planner.pool import NO_BLOCK

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class Parked:
    def __init__(self, engine: Scheduler) -> None:
        self._engine = engine
        self._loading: set[str] = set()
        self._loaded_for: weakref.WeakSet[Request] = weakref.WeakSet()

    @property
    def loading(self) -> bool:
        """Whether a worker may yet write to the blocks of one."""
        return bool(self._loading)

    def add(self, request: Request) -> None:
        self._loading.add(request.request_id)
        self._loaded_for.add(request)

    def remove(self, request: Request) -> None:
        """It is about to run."""
        self._loaded_for.discard(request)

    def must_yield(self, request: Request) -> bool:
        """Whether the request has to let another pass, lest an engine that is idle stay so.

        vLLM stops at the first waiting request that does not fit. One whose load came to nothing
        can need more than the other loads have left, and the room that vLLM still keeps for it
        can shut out a new load. So its turn is after the former, and before the latter.
        """
        if self._engine.running or not self._loaded_for:
            return False
        other: Request
        for other in self._loaded_for:
            if not other.is_finished() and other.request_id not in self._loading:
                is_promoted = other.status != RequestStatus.WAITING_FOR_REMOTE_KVS
                holds_blocks = other.num_computed_tokens > 0 or not is_promoted
                if holds_blocks == (request in self._loaded_for):
                    return True
        return False

    def end_loads(self, request_ids: Iterable[str]) -> None:
        self._loading.difference_update(request_ids)

    def discard_load(self, request: Request) -> None:
        """Have a request that waits for a load compute from nothing, in other blocks."""
        if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
            # vLLM frees the blocks of a load that failed, once it has ended.
            request.num_computed_tokens = 0
            self._engine.failed_recving_kv_req_ids.add(request.request_id)

    def start_over(self) -> dict[str, list[int]]:
        """Have each compute from nothing. Returns the blocks that each has yet to give back."""
        engine, kept = self._engine, {}
        request: Request
        for request in self._loaded_for:
            request_id = request.request_id
            if request_id not in engine.requests or request.status == RequestStatus.RUNNING:
                continue
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                self.discard_load(request)
            elif request.num_computed_tokens and not request.is_finished():
                request.num_computed_tokens = 0
                engine.kv_cache_manager.free(request)
            elif request_id not in self._loading:
                continue
            tables = engine.kv_cache_manager.get_block_ids(request_id)
            kept[request_id] = [block for table in tables for block in table if block != NO_BLOCK]
        return kept
