"""vLLM's attention layers and their metadata, in the selector's terms."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import torch

from ucm_adapt.sparse.selector import Narrowed
from ucm_adapt.vllm.sparse.support import refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backend import AttentionLayer
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl, FlashAttentionMetadata
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl, TritonAttentionMetadata

# These find a request's KV through its block table and length alone. A subclass may not, even with
# the same kernel: one for static sinks puts blocks of its own at the head of each table.
_BACKENDS = (
    "vllm.v1.attention.backends.flash_attn.FlashAttentionBackend",
    "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend",
    "vllm_on_cpu.attention.TorchBackend",
)


def full_attention_layers(config: VllmConfig) -> list[Attention]:
    """This worker's layers that can be narrowed. Windows and states are left alone."""
    from vllm.model_executor.layers.attention import Attention

    layers = []
    layer: Attention
    for layer in config.compilation_config.static_forward_context.values():
        is_causal = isinstance(layer, Attention) and layer.attn_type == "decoder"
        if is_causal and layer.sliding_window is None:
            _require_narrowable(layer)
            layers.append(layer)
    if len({layer.kv_cache.shape[2] for layer in layers}) > 1:
        raise refusal("full-attention layers whose blocks differ in size")
    return layers


def keys_of(layer: Attention) -> torch.Tensor:
    """A view of the cache, which has each token's key and then its value."""
    from vllm.platforms import current_platform

    cache: torch.Tensor = layer.kv_cache
    if cache.element_size() == 1:
        cache = cache.view(current_platform.fp8_dtype())
    return cache[..., : layer.head_size]


def scale_of(layer: Attention, query: torch.Tensor) -> float | torch.Tensor:
    """With fp8 keys or queries, it also undoes their quantisation, which can be by KV head."""
    scale: float | torch.Tensor = layer.impl.scale
    scales: AttentionLayer = layer
    for tensor, its_scale in ((layer.kv_cache, scales._k_scale), (query, scales._q_scale)):
        if tensor.element_size() == 1:
            scale = scale * its_scale.view(-1, 1, 1)
    return scale


def narrow(
    metadata: FlashAttentionMetadata | TritonAttentionMetadata, to: Narrowed
) -> FlashAttentionMetadata | TritonAttentionMetadata:
    """A copy, since layers share theirs."""
    metadata = copy.copy(metadata)
    metadata.block_table = to.block_table
    metadata.seq_lens = to.lengths
    metadata.max_seq_len = to.longest
    # FlashAttention 3's division of the work was for the old lengths. Given none, it makes one.
    metadata.scheduler_metadata = None
    return metadata


def _require_narrowable(layer: Attention) -> None:
    kind = layer.attn_backend
    if f"{kind.__module__}.{kind.__name__}" not in _BACKENDS:
        raise refusal(
            f"the attention backend {kind.__name__} "
            "(--attention-backend FLASH_ATTN and TRITON_ATTN work)"
        )
    kernel: FlashAttentionImpl | TritonAttentionImpl = layer.impl
    if kernel.alibi_slopes is not None:
        raise refusal("ALiBi, whose bias needs each token's own position")
    if layer.kv_cache.element_size() == 1 and layer.kv_cache_dtype not in ("fp8", "fp8_e4m3"):
        raise refusal(f"--kv-cache-dtype {layer.kv_cache_dtype}")
