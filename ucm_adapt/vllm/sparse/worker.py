"""Sparse attention on the worker side, which calls the selector as vLLM runs a step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ucm_adapt.errors import CompatibilityError
from ucm_adapt.log import logger
from ucm_adapt.sparse import method
from ucm_adapt.sparse.config import SparseConfig
from ucm_adapt.sparse.method import Row
from ucm_adapt.sparse.selector import Selector, summary_bytes
from ucm_adapt.vllm.sparse import events, layers, memory
from ucm_adapt.vllm.sparse.messages import ScheduledRequest
from ucm_adapt.vllm.sparse.support import refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata
    from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadata
    from vllm.v1.core.sched.output import SchedulerOutput


class SparseWorker:
    """Wraps this rank's full-attention layers, so that they run on narrowed block tables.

    Each rank chooses blocks for its own heads, so the ranks never communicate.
    """

    def __init__(self, config: VllmConfig, settings: SparseConfig) -> None:
        """Call this outside vLLM's KV memory pool, or a sleep would discard the summaries."""
        if config.compilation_config.cudagraph_mode.has_full_cudagraphs():
            raise refusal(
                "full CUDA graphs, which replay attention without its hooks (compiler passes "
                "such as fuse_attn_quant and enable_sp turn them on)"
            )
        self._layers = layers.full_attention_layers(config)
        # The requests that the selector knows, each with its `num_preemptions` when it began.
        self._preemptions: dict[str, int] = {}
        self._rows: dict[str, Row] = {}  # The current step's, by request id.
        # The layers that have yet to run in the current step, or None outside a step.
        self._pending_layers: set[int] | None = None
        if not self._layers:
            if config.parallel_config.pipeline_parallel_size == 1:
                raise refusal("a model that has no full-attention layer")
            logger.warning("ucm_sparse_config has no effect in a stage with no full attention")
            return  # This worker receives no events, so it needs no selector.
        keys = [layers.keys_of(layer) for layer in self._layers]
        sparse_method = method.load(settings)
        size = summary_bytes(sparse_method, keys)
        memory.require_summaries_fit(config.cache_config, keys[0].device, size)
        try:
            self._selector = Selector(sparse_method, settings.budget, keys)
        except torch.OutOfMemoryError:
            advice = "lower --gpu-memory-utilization or the cache's size"
            raise memory.out_of_memory_error(size, advice) from None
        # The instances are wrapped, not their class, so that dense launches have no wrapper at all.
        for index, layer in enumerate(self._layers):
            forward: Callable[..., object] = layer.impl.forward
            layer.impl.forward = functools.partial(self._attend, index, forward)
        events.add_worker(self)
        logger.warning(
            "sparse attention changes answers: %s with sparse_ratio %g in %d layers; "
            "its summaries take %.0f MiB beside the KV cache",
            *(settings.method, settings.budget.sparse_ratio, len(keys), size / 2**20),
        )

    def close(self) -> None:
        events.remove_worker(self)
        for layer in self._layers:
            vars(layer.impl).pop("forward", None)

    def update_requests(
        self, step: SchedulerOutput, requests: Mapping[str, ScheduledRequest]
    ) -> None:
        """Tells the selector which requests have ended or begun, before the batch is ordered."""
        # A request whose count has changed was preempted, and has other blocks now.
        resumed = [
            request
            for request, scheduled in requests.items()
            if self._preemptions.get(request) != scheduled.preemptions
        ]
        for request in (*step.finished_req_ids, *(step.preempted_req_ids or ()), *resumed):
            if self._preemptions.pop(request, None) is not None:
                self._selector.finish_request(request)
        self._rows = {}
        for request, scheduled in requests.items():
            if request not in self._preemptions:
                self._preemptions[request] = scheduled.preemptions
                self._selector.begin_request(request)
            queries = step.num_scheduled_tokens[request]
            self._rows[request] = Row(request, scheduled.length, queries, scheduled.decodes)

    def begin_step(self, order: Sequence[str]) -> None:
        """`order` has the request id of each row of the batch."""
        if self._rows:  # vLLM's warm-up runs have no scheduled requests.
            self._selector.begin_step([self._rows[request] for request in order])
            self._pending_layers = set(range(len(self._layers)))

    def finish_step(self) -> None:
        rows, missed = self._rows, self._pending_layers
        self._rows, self._pending_layers = {}, None
        if not rows:
            return
        # The step bypassed `begin_step` or a layer's wrapper. If we carried on, attention would
        # be silently dense, or a later step would use a choice of blocks that was never made.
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
        """Takes the place of the backend's `forward` in the layer with that `index`."""
        if self._pending_layers is None:
            return forward(layer, query, key, value, kv_cache, attn_metadata, output, **options)
        self._pending_layers.discard(index)
        scale = layers.scale_of(layer, query)
        table, lengths = attn_metadata.block_table, attn_metadata.seq_lens
        if narrowed := self._selector.before_layer(index, query, scale, table, lengths):
            attn_metadata = layers.narrow(attn_metadata, narrowed)
        result = forward(layer, query, key, value, kv_cache, attn_metadata, output, **options)
        self._selector.after_layer(index, output)
        return result
