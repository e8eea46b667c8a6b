"""Keeps Triton's attention from overwriting the per-token scales of a block that was loaded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import flag
from ucm_adapt.vllm.layers.record import LayerGroup

if TYPE_CHECKING:
    import torch
    from vllm.config import VllmConfig


def initialize_before_loads(groups: Sequence[LayerGroup], config: VllmConfig) -> None:
    """Has each layer do now what it would otherwise do in its first forward pass.

    In some releases, that pass sets the scales of every block in the pool to 1. A server that does
    not warm its attention up can load its first request's blocks before then.
    """
    if not flag("vllm", "triton_resets_scales"):
        return
    if not any("per_token_head" in layer.packing for group in groups for layer in group.values()):
        return
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl

    # These include the layers that only read another layer's KV, which reset its scales too.
    for layer in config.compilation_config.static_forward_context.values():
        if isinstance(layer, Attention) and isinstance(impl := layer.impl, TritonAttentionImpl):
            kv_cache: torch.Tensor = layer.kv_cache
            if impl._is_per_token_head_quant and kv_cache.numel():
                impl._ensure_scale_caches(kv_cache)
