"""Says which KV heads a rank holds, and what the bytes of one of its pages mean."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.linear import QKVParallelLinear
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from ucm_adapt.store.layout import ELEMENT_BYTES, Array, Heads, describe

# The axes of a page in each of SGLang's layouts, outermost first. The channels come last. Keys and
# values are an array each, except in `layer_first`, where they take turns layer by layer.
_AXES = {
    "layer_first": ("layer", "token", "head"),
    "page_first": ("token", "layer", "head"),
    "page_first_direct": ("layer", "token", "head"),
    "page_head": ("head", "token", "layer"),
}


def heads_of(model: torch.nn.Module, config: object, rank: int, ranks: int) -> Heads | None:
    """Returns the KV heads of one of the `ranks` that serve the same requests.

    If there are more ranks than heads, neighbouring ranks hold the same head. That is certain only
    where SGLang's own projection divides the heads, so for any other model the answer is None.
    """
    divisions = set()
    for module in model.modules():
        if any(isinstance(child, RadixAttention) for child in module.children()):
            projections: list[QKVParallelLinear] = [
                each for each in module.modules() if isinstance(each, QKVParallelLinear)
            ]
            if len(projections) != 1:
                return None
            qkv: QKVParallelLinear = projections[0]
            divisions.add((qkv.total_num_kv_heads, qkv.num_kv_heads, qkv.num_kv_head_replicas))
    if len(divisions) != 1:
        return None
    ((total, held, replicas),) = divisions
    # On a CPU, SGLang adds empty heads instead, and notes the true number in the configuration.
    if vars(config).get("original_total_num_kv_heads", total) != total:
        return None
    return Heads(rank // replicas * held, held, total) if total * replicas == held * ranks else None


def text_of(
    host: Any, model: torch.nn.Module, heads: Heads | None, dtype: torch.dtype, page_bytes: int
) -> str:
    """Returns the text for `Memory(layout=...)`, which is empty if we cannot describe a page.

    `host` is the pool of attention KV. `dtype` is the KV's type, which the pool may hold as bytes.
    """
    if not isinstance(host, MHATokenToKVPoolHost | MLATokenToKVPoolHost) or host.dcp_size > 1:
        return ""
    # In a hybrid model, only some layers have KV.
    attention: list[RadixAttention] = [m for m in model.modules() if isinstance(m, RadixAttention)]
    layers = tuple(sorted({layer.layer_id for layer in attention}))
    if isinstance(host, MLATokenToKVPoolHost):
        return _of_latents(host, layers, dtype, page_bytes)
    return _of_keys_and_values(host, layers, heads, dtype, page_bytes)


def _of_keys_and_values(
    host: MHATokenToKVPoolHost,
    layers: tuple[int, ...],
    heads: Heads | None,
    dtype: torch.dtype,
    page_bytes: int,
) -> str:
    if heads is None or heads.held != host.head_num or not _is_known(host, layers, dtype):
        return ""
    channels = page_bytes // (len(layers) * host.page_size * heads.held * dtype.itemsize)
    keys, values = ("key", host.head_dim), ("value", channels - host.head_dim)
    axes = _axes(host, layers, heads)
    if values[1] < 1:
        return ""
    if host.layout == "layer_first":
        layer, *inner = axes
        axes = (layer, ("channel", 2), *inner, ("channel", host.head_dim))
        arrays = [Array(layers, heads, _name_of(dtype), axes, (keys, values))]
    else:
        arrays = [
            Array(layers, heads, _name_of(dtype), (*axes, ("channel", kind[1])), (kind,))
            for kind in (keys, values)
        ]
    return _text(arrays, page_bytes)


def _of_latents(
    host: MLATokenToKVPoolHost, layers: tuple[int, ...], dtype: torch.dtype, page_bytes: int
) -> str:
    if not _is_known(host, layers, dtype):
        return ""
    one_head = Heads(0, 1, 1)
    channels = [("latent", host.kv_lora_rank), ("rotary", host.qk_rope_head_dim)]
    axes = (*_axes(host, layers, one_head), ("channel", sum(count for _, count in channels)))
    present = tuple((kind, count) for kind, count in channels if count)
    return _text([Array(layers, one_head, _name_of(dtype), axes, present)], page_bytes)


def _is_known(
    host: MHATokenToKVPoolHost | MLATokenToKVPoolHost, layers: tuple[int, ...], dtype: torch.dtype
) -> bool:
    has_known_elements = _name_of(dtype) in ELEMENT_BYTES and dtype.itemsize == host.dtype.itemsize
    return host.layout in _AXES and len(layers) == host.layer_num and has_known_elements


def _axes(
    host: MHATokenToKVPoolHost | MLATokenToKVPoolHost, layers: tuple[int, ...], heads: Heads
) -> tuple[tuple[str, int], ...]:
    lengths = {"layer": len(layers), "token": host.page_size, "head": heads.held}
    return tuple((name, lengths[name]) for name in _AXES[host.layout])


def _text(arrays: list[Array], page_bytes: int) -> str:
    """A page that holds more than the arrays, such as scales, is opaque."""
    fits = sum(array.size for array in arrays) == page_bytes
    return describe(arrays, page_bytes) if fits else ""


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
