"""The Mamba-family states that a prefill step writes to blocks outside the request's table.

A step that runs past a place where a hit can end leaves the state at that place in a checkpoint
block. With blocks of 128, a prompt of 700 tokens is one step, and its checkpoint is at 640.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import variant
from ucm_adapt.vllm.request import Checkpoint

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import KVConnectorBlockState, SchedulerOutput


def of_step(step: SchedulerOutput) -> dict[str, list[Checkpoint]]:
    """By request id. vLLM frees these blocks when the step ends, unless they are pinned now."""
    return _read(step)


def tables_hold_checkpoints(step: SchedulerOutput) -> dict[str, list[Checkpoint]]:
    return {}


def detaches_checkpoints(step: SchedulerOutput) -> dict[str, list[Checkpoint]]:
    state: KVConnectorBlockState = step.kv_connector_block_state
    checkpoints: dict[str, list[Checkpoint]] = {}
    for request_id in state.boundary_state_offloads.keys() & step.num_scheduled_tokens.keys():
        tables = state.get_block_ids(request_id)
        for group, block_id, tokens in state.boundary_state_offloads[request_id]:
            # vLLM also offers the states that are in the table, which are saved from there.
            if block_id not in tables[group]:
                checkpoints.setdefault(request_id, []).append(Checkpoint(group, block_id, tokens))
    return checkpoints


_read = variant("vllm", tables_hold_checkpoints, detaches_checkpoints)
