"""A worker's part: turns vLLM's steps and attention calls into the selector's hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ucm_adapt.errors import CompatibilityError
from ucm_adapt.log import logger
from ucm_adapt.sparse import method
from ucm_adapt.sparse.config import SparseConfig
from ucm_adapt.sparse.method import Row
from ucm_adapt.sparse.selector import Selector, summary_bytes
from ucm_adapt.vllm import sparse
from ucm_adapt.vllm.sparse import layers, memory
from ucm_adapt.vllm.sparse.support import refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata
    from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadata
    from vllm.v1.core.sched.output import SchedulerOutput

    from ucm_adapt.vllm.sparse.scheduler import Turn


class SparseWorker:
    """Each rank chooses for its own heads, so the ranks have nothing to tell each other."""

    def __init__(self, config: VllmConfig, settings: SparseConfig) -> None:
        """Call this outside vLLM's KV memory pool, whose tensors sleep throws away."""
        if config.compilation_config.cudagraph_mode.has_full_cudagraphs():
            raise refusal(
                "full CUDA graphs, which replay attention without its hooks (compiler passes "
                "such as fuse_attn_quant and enable_sp turn them on)"
            )
        self._layers = layers.full_attention_layers(config)
        self._preemptions: dict[str, int] = {}  # by request that has begun
        self._rows: dict[str, Row] = {}
        self._layers_to_go: set[int] | None = None  # None outside a step
        if not self._layers:
            if config.parallel_config.pipeline_parallel_size == 1:
                raise refusal("a model that has no full-attention layer")
            logger.warning("ucm_sparse_config has no effect in a stage with no full attention")
            return
        keys = [layers.keys_of(layer) for layer in self._layers]
        chosen = method.load(settings)
        size = summary_bytes(chosen, keys)
        memory.require(config.cache_config, keys[0].device, size)
        try:
            self._selector = Selector(chosen, settings.budget, keys)
        except torch.OutOfMemoryError:
            raise memory.shortage(
                size, "lower --gpu-memory-utilization or the cache's size"
            ) from None
        # On the instances, so that attention has no wrapper at all in other launches.
        for index, layer in enumerate(self._layers):
            forward: Callable[..., object] = layer.impl.forward
            layer.impl.forward = functools.partial(self._attend, index, forward)
        sparse.workers.add(self)
        logger.warning(
            "sparse attention changes answers: %s with sparse_ratio %g in %d layers; "
            "its summaries take %.0f MiB beside the KV cache",
            *(settings.method, settings.budget.sparse_ratio, len(keys), size / 2**20),
        )

    def close(self) -> None:
        sparse.workers.discard(self)
        for layer in self._layers:
            vars(layer.impl).pop("forward", None)

    def receive(self, step: SchedulerOutput, turns: dict[str, Turn]) -> None:
        """Before the runner has put the batch in order."""
        resumed = [r for r, turn in turns.items() if self._preemptions.get(r) != turn.preemptions]
        for request in (*step.finished_req_ids, *(step.preempted_req_ids or ()), *resumed):
            if self._preemptions.pop(request, None) is not None:
                self._selector.finish_request(request)
        self._rows = {}
        for request, turn in turns.items():
            if request not in self._preemptions:
                self._preemptions[request] = turn.preemptions
                self._selector.begin_request(request)
            queries = step.num_scheduled_tokens[request]
            self._rows[request] = Row(request, turn.length, queries, turn.decodes)

    def begin_step(self, order: Sequence[str]) -> None:
        if self._rows:  # not in a warm-up
            self._selector.begin_step([self._rows[request] for request in order])
            self._layers_to_go = set(range(len(self._layers)))

    def finish_step(self) -> None:
        rows, missed = self._rows, self._layers_to_go
        self._rows, self._layers_to_go = {}, None
        if not rows:
            return
        # Going on would be dense in silence, or would use a choice that was never made.
        if missed is None or missed:
            where = self._layers[min(missed)].layer_name if missed else "the model runner"
            raise CompatibilityError(
                f"{where} went round sparse attention's hooks: start without ucm_sparse_config"
            )
        self._selector.finish_step()

    def _attend(
        self,
        index: int,
        forward: Callable[..., object],
        layer: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: FlashAttentionMetadata | TritonAttentionMetadata,
        output: torch.Tensor,
        **options: Any,
    ) -> object:
        if self._layers_to_go is None:
            return forward(layer, query, key, value, kv_cache, attn_metadata, output, **options)
        self._layers_to_go.discard(index)
        scale = layers.scale_of(layer, query)
        table, lengths = attn_metadata.block_table, attn_metadata.seq_lens
        if narrowed := self._selector.before_layer(index, query, scale, table, lengths):
            attn_metadata = layers.narrow(attn_metadata, narrowed)
        result = forward(layer, query, key, value, kv_cache, attn_metadata, output, **options)
        self._selector.after_layer(index, output)
        return result
