"""Keeps the engine going when loads are slow or fail."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ucm_adapt.compat.patch import Call, patch
from ucm_adapt.vllm import events
from ucm_adapt.vllm.planner.pool import NULL_BLOCK

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.request_queue import RequestQueue
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner


class _OutOfTurn:
    """Stands in for a waiting queue in the scheduler's loop, with one request at its front."""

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
    """Admit the requests that hold loaded blocks first, or the engine can hang for good.

    vLLM stops at the first waiting request that does not fit. Suppose that request B overtook
    request A during A's lookup, and loaded into the blocks that A needs. A is then at the front and
    never fits, and B never gets its turn to run and free them.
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


@patch("vllm.v1.core.sched.scheduler:Scheduler._handle_invalid_blocks")
def hybrid_invalid_blocks(
    wrapped: Call[set[str]], self: Scheduler, invalid_block_ids: set[int]
) -> set[str]:
    """Start a hybrid request again when its load fails.

    vLLM resumes the request at its first invalid block. With several cache groups that crashes.
    With a sliding window alone it gives a wrong answer: we loaded no window for that position.
    """
    from vllm.v1.request import RequestStatus

    unclaimed = set(invalid_block_ids)
    request: Request
    for request in self.skipped_waiting if self.recompute_kv_load_failures else ():
        if request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
            continue
        tables = self.kv_cache_manager.get_block_ids(request.request_id)
        own = set().union(*tables)
        if (len(tables) > 1 or NULL_BLOCK in own) and not own.isdisjoint(invalid_block_ids):
            request.num_computed_tokens = 0
            self.failed_recving_kv_req_ids.add(request.request_id)
            unclaimed -= own
    # vLLM deals with the remaining blocks, unless they belonged to requests that were aborted.
    for request in (*self.running, *self.skipped_waiting):
        tables = self.kv_cache_manager.get_block_ids(request.request_id)
        if not all(map(unclaimed.isdisjoint, tables)):
            return wrapped(invalid_block_ids=unclaimed)
    return set()


@patch("vllm.v1.core.sched.scheduler:Scheduler.update_from_output")
def spoiled_passes(
    wrapped: Call[object],
    self: Scheduler,
    scheduler_output: SchedulerOutput,
    model_runner_output: ModelRunnerOutput,
) -> object:
    """Throw away what was computed on a layerwise load that failed, and preempt its request.

    vLLM only lowers the request's `num_computed_tokens`. That leaves wrong the steps in flight, the
    model runner's own count, any Mamba-family state, and the blocks already in its prefix cache.
    Newer releases preempt a plain model's request themselves, but still crash on a hybrid's.
    """
    if events.has_scheduler():
        results: KVConnectorOutput | None = model_runner_output.kv_connector_output
        events.restart_failed_passes(
            self,
            scheduler_output.num_scheduled_tokens,
            set() if results is None else results.invalid_block_ids,
            restart=lambda request_id: _restart(self, request_id, model_runner_output),
        )
    return wrapped()


def _restart(scheduler: Scheduler, request_id: str, output: ModelRunnerOutput) -> None:
    """Drops what the step sampled for the request, and preempts the request."""
    request: Request | None = scheduler.requests.get(request_id)
    if request is None or request.is_finished():
        return
    if output.sampled_token_ids:
        output.sampled_token_ids[output.req_ids.index(request.request_id)] = []
    if request in scheduler.running:
        scheduler.running.remove(request)
        scheduler._preempt_request(request=request, timestamp=time.monotonic())
    request.num_output_placeholders = 0


@patch("vllm.v1.worker.gpu_model_runner:GPUModelRunner._update_states")
def spoiled_placeholders(
    wrapped: Call[object], self: GPUModelRunner, scheduler_output: SchedulerOutput
) -> object:
    """Have every pipeline stage forget a first token that `spoiled_passes` threw away.

    On the V1 runner only the last stage forgets it. The stages then disagree, and the engine hangs.
    """
    cached = scheduler_output.scheduled_cached_reqs
    for request_id in cached.resumed_req_ids:
        if not cached.num_output_tokens[cached.req_ids.index(request_id)]:
            self.requests[request_id].output_token_ids.clear()
    return wrapped()


@patch("vllm.v1.engine.core:EngineCore.__init__")
def startup_cleanup(wrapped: Call[None], self: EngineCore) -> None:
    """Stop the workers if the engine fails to start after they have, as when we refuse a launch.

    vLLM leaves them, with their GPU memory, until the process ends. That matters only for an engine
    in its caller's process. Only there is this patch applied before the constructor is called.
    """
    try:
        return wrapped()
    except BaseException:
        if "model_executor" in vars(self):
            self.model_executor.shutdown()
        raise
