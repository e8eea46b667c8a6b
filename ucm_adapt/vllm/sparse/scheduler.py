"""Sparse attention on the scheduler side, which tells the workers which requests decode.

A worker cannot work that out: a request with one scheduled token may also be at the last chunk of
a prefill, which has to attend to every block.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.vllm.sparse import events
from ucm_adapt.vllm.sparse.messages import ScheduledRequest
from ucm_adapt.vllm.sparse.support import refusal

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class SparseScheduler:
    """Reads each step's requests from vLLM's scheduler."""

    def __init__(self, engine: Scheduler) -> None:
        # The other connectors of a MultiConnector would save the KV that we decode sparsely.
        if engine.vllm_config.kv_transfer_config.kv_connector == "MultiConnector":
            raise refusal("MultiConnector")
        self._engine = engine
        events.add_block_pool(engine.kv_cache_manager.block_pool)

    def scheduled_requests(self, step: SchedulerOutput) -> dict[str, ScheduledRequest]:
        """Call this before vLLM adds the step's tokens to `num_computed_tokens`."""
        scheduled = {}
        for request_id, count in step.num_scheduled_tokens.items():
            request: Request = self._engine.requests[request_id]
            length = request.num_computed_tokens + count
            decodes = (
                count == 1
                and length > request.num_prompt_tokens
                # After a preemption, vLLM prefills the tokens that were already generated.
                and length >= request.num_tokens
                # Streaming input turns generated tokens into prompt, whose blocks may be cached.
                and not request.resumable
            )
            scheduled[request_id] = ScheduledRequest(length, decodes, request.num_preemptions)
        return scheduled
