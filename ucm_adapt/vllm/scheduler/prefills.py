"""Follows the prefills in vLLM's scheduler: how long they take, and how much of them is left."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ucm_adapt.vllm.planner.rates.prefill_rate import MIN_STEP_TOKENS, PrefillRate, StepTimer

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class VllmPrefills:
    """The planner's `Prefills`. It covers the requests that bypass the cache too."""

    def __init__(self, engine: Scheduler, draft_tokens: int) -> None:
        self.rate = PrefillRate()
        self._timer = StepTimer(self.rate)
        self._engine = engine
        self._decode_tokens = 1 + draft_tokens

    def remaining(self) -> Iterator[range]:
        request: Request
        for request in self._engine.running:
            # The workers get a plan while the steps before it still run, so those count too.
            committed = request.num_computed_tokens - request.num_in_flight_tokens
            if request.num_tokens - committed > self._decode_tokens:
                yield range(committed, request.num_tokens)

    def on_step(self, step: SchedulerOutput) -> None:
        """Call this before vLLM counts the step's tokens as computed."""
        self._timer.poll()
        scheduled: dict[str, int] = step.num_scheduled_tokens
        if sum(scheduled.values()) - len(scheduled) < MIN_STEP_TOKENS:
            return
        pieces = []
        for request_id, tokens in scheduled.items():
            if tokens > self._decode_tokens:
                request: Request = self._engine.requests[request_id]
                start = request.num_computed_tokens
                pieces.append(range(start, start + tokens))
        if sum(map(len, pieces)) >= MIN_STEP_TOKENS:
            has_ended = functools.partial(_has_computed, request, pieces[-1].stop)
            self._timer.on_scheduled(pieces, functools.partial(has_ended, request.num_preemptions))

    def on_finished(self) -> None:
        """A request has finished, after which the engine may take no step for a long time."""
        self._timer.poll()


def _has_computed(request: Request, end: int, preemptions: int) -> bool | None:
    """vLLM does not tell a connector which step has ended, but a request of that step shows it."""
    if request.num_preemptions != preemptions:
        return None
    if request.num_computed_tokens - request.num_in_flight_tokens >= end:
        return True
    return None if request.is_finished() or request.num_computed_tokens < end else False
