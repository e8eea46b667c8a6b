"""Reads the selector's inputs from vLLM's attention layers, and writes its choice back."""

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

# These backends find a request's KV through its block table and its length alone. They are matched
# by exact class, because a subclass may do more even with the same kernel: the subclass for static
# sinks puts blocks of its own at the start of each table.
_BACKENDS = (
    "vllm.v1.attention.backends.flash_attn.FlashAttentionBackend",
    "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend",
    "vllm_on_cpu.attention.TorchBackend",
)


def full_attention_layers(config: VllmConfig) -> list[Attention]:
    """Returns the layers to narrow. Sliding-window and Mamba-family layers are left alone."""
    from vllm.model_executor.layers.attention import Attention

    _require_no_indexer(config)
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
    """Returns a view of the layer's keys. The cache's last axis has a key and then its value."""
    from vllm.platforms import current_platform

    cache: torch.Tensor = layer.kv_cache
    if cache.element_size() == 1:
        cache = cache.view(current_platform.fp8_dtype())
    return cache[..., : layer.head_size]


def scale_of(layer: Attention, query: torch.Tensor) -> float | torch.Tensor:
    """Returns the factor that turns the product of a query and a key into a logit.

    That is the softmax scale, times the quantisation scales of fp8 keys and queries. A checkpoint
    can have a quantisation scale for each KV head.
    """
    scale: float | torch.Tensor = layer.impl.scale
    scales: AttentionLayer = layer
    for tensor, fp8_scale in ((layer.kv_cache, scales._k_scale), (query, scales._q_scale)):
        if tensor.element_size() == 1:
            scale = scale * fp8_scale.view(-1, 1, 1)
    return scale


def narrow(
    metadata: FlashAttentionMetadata | TritonAttentionMetadata, to: Narrowed
) -> FlashAttentionMetadata | TritonAttentionMetadata:
    """Returns a narrowed copy of the metadata. The original is shared by several layers."""
    metadata = copy.copy(metadata)
    metadata.block_table = to.block_table
    metadata.seq_lens = to.lengths
    metadata.max_seq_len = to.longest
    # FlashAttention 3's schedule was made for the old lengths. Given None, it makes a new one.
    metadata.scheduler_metadata = None
    return metadata


def _require_no_indexer(config: VllmConfig) -> None:
    """Such a model is sparse already, and was trained with its few other layers attending fully."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    for name, layer in config.compilation_config.static_forward_context.items():
        if isinstance(layer, AttentionLayerBase) and layer.get_attn_backend().is_sparse():
            raise refusal(f"a model whose indexer already chooses the tokens ({name})")


def _require_narrowable(layer: Attention) -> None:
    backend = layer.attn_backend
    if f"{backend.__module__}.{backend.__name__}" not in _BACKENDS:
        raise refusal(
            f"the attention backend {backend.__name__} "
            "(--attention-backend FLASH_ATTN and TRITON_ATTN work)"
        )
    kernel: FlashAttentionImpl | TritonAttentionImpl = layer.impl
    if kernel.alibi_slopes is not None:
        raise refusal("ALiBi, whose bias needs each token's own position")
    if layer.kv_cache.element_size() == 1 and layer.kv_cache_dtype not in ("fp8", "fp8_e4m3"):
        raise refusal(f"--kv-cache-dtype {layer.kv_cache_dtype}")
