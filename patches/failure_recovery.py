"""Keeps the engine going when loads are slow or fail."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.patch import Call, patch

if TYPE_CHECKING:
    from vllm.v1.core.sched.request_queue import RequestQueue
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class _OutOfTurn:
    """A queue as the scheduler's loop uses it, with one request moved to the front."""

    def __init__(self, queue: RequestQueue, request: Request) -> None:
        self._queue = queue
        self._request = request

    def peek_request(self) -> Request:
        return self._request

    def pop_request(self) -> Request:
        self._queue.remove_request(self._request)
        return self._request


@patch("vllm.v1.core.sched.scheduler:Scheduler._select_waiting_queue_for_scheduling")
def stranded_loads(wrapped: Call[object], self: Scheduler) -> object:
    """Serve requests that hold blocks for a load first, or the engine can hang for good.

    vLLM stops at the first waiting request that does not fit. If a later one overtook it during
    its lookup, and loaded into the blocks that it needs, neither ever runs.
    """
    from vllm.v1.request import RequestStatus

    loaded = self.finished_recving_kv_req_ids
    if loaded or not self.running:
        for request in self.skipped_waiting:
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                ready = request.request_id in loaded
            else:
                ready = request.num_computed_tokens > 0
            if ready:
                return _OutOfTurn(self.skipped_waiting, request)
    return wrapped()
