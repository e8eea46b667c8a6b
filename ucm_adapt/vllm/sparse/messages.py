"""What the scheduler side tells the workers about a step, for sparse attention."""

from __future__ import annotations

from typing import NamedTuple


class ScheduledRequest(NamedTuple):
    """One request that vLLM has scheduled in a step."""

    length: int  # The request's computed tokens once the step is over.
    decodes: bool  # Whether the step decodes, and so may attend sparsely.
    preemptions: int  # vLLM's `num_preemptions`. A request has new blocks after each preemption.
