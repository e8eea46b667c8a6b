"""Tells sparse attention what vLLM's connector API does not.

Without `ucm_sparse_config`, each patch only calls the function that it wraps. Attention itself is
not patched here: ucm_adapt/vllm/sparse/worker.py wraps each layer when sparse attention is on.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.patch import Call, patch
from ucm_adapt.vllm.sparse import events

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    from ucm_adapt.vllm.metadata import UCMConnectorMetadata


@patch("vllm.v1.worker.gpu_worker:Worker.execute_model")
def follow_steps(wrapped: Call[object], scheduler_output: SchedulerOutput) -> object:
    """Report each step's start and end; vLLM may call a connector only after the forward pass."""
    metadata: UCMConnectorMetadata | None = scheduler_output.kv_connector_metadata
    if not events.has_workers() or metadata is None:
        return wrapped()
    events.before_step(scheduler_output, metadata.sparse_requests)
    output = wrapped()
    events.after_step()
    return output


@patch("vllm.v1.worker.gpu.model_runner:GPUModelRunner.prepare_inputs")
def order_rows(wrapped: Call[InputBatch]) -> InputBatch:
    """Report each row's request; the runner reorders the batch, and its metadata has no ids."""
    batch = wrapped()
    events.on_batch_ordered(batch.req_ids)
    return batch


@patch("vllm.v1.worker.gpu_model_runner:GPUModelRunner._prepare_inputs")
def order_rows_on_v1(wrapped: Call[object], self: GPUModelRunner) -> object:
    """Report each row's request on vLLM's older model runner, as `order_rows` does on the newer."""
    if events.has_workers():
        events.on_batch_ordered(self.input_batch.req_ids)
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

    The KV of a sparsely decoded token differs from what a prefill would compute. That is true in
    sliding-window and Mamba-family layers too, since their inputs came through sparse layers.
    """
    prompt_blocks = request.num_prompt_tokens // block_size
    if not events.caches_prompts_only(self) or num_full_blocks <= prompt_blocks:
        return wrapped()
    if num_cached_blocks >= prompt_blocks:
        return None
    mask = block_mask and block_mask[: prompt_blocks - num_cached_blocks]
    return wrapped(num_full_blocks=prompt_blocks, block_mask=mask)
