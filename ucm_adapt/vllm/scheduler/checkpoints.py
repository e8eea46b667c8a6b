"""The Mamba-family states that a prefill step writes to blocks outside the request's table.

A step that runs past a place where a hit can end leaves the state at that place in a checkpoint
block. With blocks of 128, a prompt of 700 tokens is one step, and its checkpoint is at 640.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import flag
from ucm_adapt.vllm.planner.inputs import Checkpoint

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput


def of_step(step: SchedulerOutput) -> dict[str, list[Checkpoint]]:
    """The step's checkpoints, by request id. vLLM frees them when the step ends, unless pinned."""
    if not flag("vllm", "has_mamba_prefill_checkpoints"):
        return {}  # these releases keep a checkpoint in the block table, like any other state
    # `boundary_state_offloads` is no use here: it can name a block that has since been reused.
    checkpoints: dict[str, list[Checkpoint]] = {}
    for group, by_request in (step.mamba_prefill_checkpoints or {}).items():
        for request_id, (offset, block_id) in by_request.items():
            checkpoints.setdefault(request_id, []).append(Checkpoint(group, block_id, offset))
    return checkpoints
