"""The scheduler's part: it alone knows for certain whether a lone token is a decode."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ucm_adapt.vllm import sparse
from ucm_adapt.vllm.sparse.support import refusal

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class Turn(NamedTuple):
    """A request's place in a step."""

    length: int
    decodes: bool
    preemptions: int  # after each, it has other blocks


class SparseScheduler:
    def __init__(self, engine: Scheduler) -> None:
        # Its other children would save what we decode.
        if engine.vllm_config.kv_transfer_config.kv_connector == "MultiConnector":
            raise refusal("MultiConnector")
        self._engine = engine
        sparse.pools.add(engine.kv_cache_manager.block_pool)

    def turns(self, step: SchedulerOutput) -> dict[str, Turn]:
        turns = {}
        for request_id, count in step.num_scheduled_tokens.items():
            request: Request = self._engine.requests[request_id]
            length = request.num_computed_tokens + count
            decodes = count == 1 and length > request.num_prompt_tokens
            # After a preemption, generated tokens are prefilled again. And streaming input turns
            # them into prompt, which may be cached.
            decodes = decodes and length >= request.num_tokens and not request.resumable
            turns[request_id] = Turn(length, decodes, request.num_preemptions)
        return turns
