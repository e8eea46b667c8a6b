"""What sparse attention needs to know and vLLM's connector API does not tell.

Without `ucm_sparse_config`, each of these only forwards. Attention itself is wrapped layer by
layer, in ucm_adapt/vllm/sparse/worker.py, and only when it is on.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.patch import Call, patch
from ucm_adapt.vllm import sparse

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    from ucm_adapt.vllm.metadata import PlanEnvelope


@patch("vllm.v1.worker.gpu_worker:Worker.execute_model")
def follow_steps(wrapped: Call[object], scheduler_output: SchedulerOutput) -> object:
    """Begin and finish requests and steps; a connector may hear of a step only after its pass."""
    envelope: PlanEnvelope | None = scheduler_output.kv_connector_metadata
    if not sparse.workers or envelope is None:
        return wrapped()
    for worker in sparse.workers:
        worker.receive(scheduler_output, envelope.turns)
    output = wrapped()
    for worker in sparse.workers:
        worker.finish_step()
    return output


@patch("vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs")
def order_rows(wrapped: Call[InputBatch]) -> InputBatch:
    """Say which request each row is; the runner reorders them, and metadata has no names."""
    batch = wrapped()
    for worker in sparse.workers:
        worker.begin_step(batch.req_ids)
    return batch


@patch("vllm.v1.worker.gpu_model_runner:GPUModelRunner._prepare_inputs")
def order_rows_on_v1(wrapped: Call[object], self: GPUModelRunner) -> object:
    """The same on the older model runner."""
    for worker in sparse.workers:
        worker.begin_step(self.input_batch.req_ids)
    return wrapped()


@patch("vllm.v1.core.block_pool:BlockPool.cache_full_blocks")
def cache_prompts_only(
    wrapped: Call[None],
    self: BlockPool,
    request: Request,
    num_cached_blocks: int,
    num_full_blocks: int,
    block_size: int,
    block_mask: list[bool] | None,
) -> None:
    """Keep decoded blocks out of vLLM's prefix cache, where a later prompt would take them.

    That goes for windows and states too, since their inputs came through narrowed layers.
    """
    exact = request.num_prompt_tokens // block_size
    if self not in sparse.pools or num_full_blocks <= exact:
        return wrapped()
    if num_cached_blocks >= exact:
        return None
    mask = block_mask and block_mask[: exact - num_cached_blocks]
    return wrapped(num_full_blocks=exact, block_mask=mask)
