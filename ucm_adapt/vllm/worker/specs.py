"""Reads vLLM's `KVCacheSpec`s, which declare each cache group's layers and their pages."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

from ucm_adapt.compat.matrix import variant
from ucm_adapt.vllm.startup.support import refusal, require_no_indexer
from ucm_adapt.vllm.transfer.layout import Page, StatePage

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

# vllm-ascend's subclasses for plain layers, which only add what its kernels need to know.
_ASCEND_KINDS = ("FullAttentionSpec", "SlidingWindowSpec", "AscendMLAAttentionSpec")


def layers_by_group(kv_cache_config: KVCacheConfig) -> list[dict[str, KVCacheSpec]]:
    """Returns each cache group's specs by layer, or refuses a kind of layer that we cannot cache.

    A group is empty if this pipeline stage has none of its layers.
    """
    return variant("vllm", groups_by_spec, groups_by_manager)(kv_cache_config)


def groups_by_spec(kv_cache_config: KVCacheConfig) -> list[dict[str, KVCacheSpec]]:
    """In these releases a group has one spec, which can wrap a spec for each layer."""
    from vllm.v1.kv_cache_interface import (
        FullAttentionSpec,
        SlidingWindowSpec,
        UniformTypeKVCacheSpecs,
    )

    groups = []
    for group in kv_cache_config.kv_cache_groups:
        shared: KVCacheSpec = group.kv_cache_spec
        specs = dict.fromkeys(group.layer_names, shared)
        if isinstance(shared, UniformTypeKVCacheSpecs):
            specs = {name: shared.kv_cache_specs[name] for name in group.layer_names}
        for name, spec in specs.items():
            _require_kind(name, spec, FullAttentionSpec, SlidingWindowSpec)
        groups.append(specs)
    return groups


def groups_by_manager(kv_cache_config: KVCacheConfig) -> list[dict[str, KVCacheSpec]]:
    """In these releases a group has a spec for each layer, and says whether it can be cached."""
    groups = []
    for group in kv_cache_config.kv_cache_groups:
        for name, spec in group.kv_cache_specs.items():
            _require_kind(name, spec, AttentionSpec)
            if not group.prefix_cacheable or not group.enable_kv_transfer or group.host_resident:
                raise refusal(f"a model with KV that vLLM keeps out of its prefix cache ({name})")
        groups.append(dict(group.kv_cache_specs))
    return groups


def alignment(kv_cache_config: KVCacheConfig, config: VllmConfig) -> int:
    """The tokens in which every group ends a block, also one that this pipeline stage lacks."""
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

    scheduler_block_size, _ = resolve_kv_cache_block_sizes(kv_cache_config, config)
    return int(scheduler_block_size)


def page(spec: KVCacheSpec) -> Page | StatePage:
    """Describes the bytes that one layer holds for one block."""
    return _state_page(spec) if is_state(spec) else _attention_page(spec)


def is_state(spec: KVCacheSpec) -> bool:
    """Whether the layer keeps a recurrent state in place of keys and values."""
    return isinstance(spec, MambaSpec)


def is_replicated(spec: KVCacheSpec) -> bool:
    """Whether all tensor-parallel ranks have equal KV, as under MLA, whose heads share a latent."""
    return isinstance(spec, MLAAttentionSpec)


def _require_kind(layer: str, spec: KVCacheSpec, *attention: type) -> None:
    """Refuses a layer unless its spec is one of the `attention` classes, MLA or Mamba."""
    require_no_indexer(layer)
    # The class has to match exactly, because subclasses (for sinks, ring buffers or hidden states)
    # change what a block means.
    kind = type(spec)
    is_ascend = kind.__module__.startswith("vllm_ascend.") and kind.__name__ in _ASCEND_KINDS
    if kind not in (*attention, MLAAttentionSpec, MambaSpec) and not is_ascend:
        raise refusal(f"a model with {kind.__name__} layers ({layer})")


def _attention_page(spec: AttentionSpec) -> Page:
    return Page(spec.num_kv_heads, spec.block_size, spec.real_page_size_bytes)


def _state_page(spec: MambaSpec) -> StatePage:
    tensors = list(zip(spec.shapes, spec.dtypes, strict=True))
    contents = " and ".join(f"{dtype} {tuple(shape)}" for shape, dtype in tensors)
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in tensors)
    return StatePage(spec.block_size, contents.replace("torch.", ""), size, spec.page_size_bytes)
