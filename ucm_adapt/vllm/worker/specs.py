"""Each cache group's layers and their pages, as vLLM declares them to a worker."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

from ucm_adapt.compat.matrix import variant
from ucm_adapt.vllm.startup.support import refusal, require_no_indexer
from ucm_adapt.vllm.transfer.layout import Page, StatePage

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

# vllm-ascend's subclasses for plain layers, which only add what its kernels need to know.
_ASCEND_KINDS = ("FullAttentionSpec", "SlidingWindowSpec", "AscendMLAAttentionSpec")


def layers_by_group(kv_cache_config: KVCacheConfig) -> list[dict[str, KVCacheSpec]]:
    """A pipeline stage can have no layer of a group."""
    return variant("vllm", groups_by_spec, groups_by_manager)(kv_cache_config)


def groups_by_spec(kv_cache_config: KVCacheConfig) -> list[dict[str, KVCacheSpec]]:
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
    groups = []
    for group in kv_cache_config.kv_cache_groups:
        for name, spec in group.kv_cache_specs.items():
            _require_kind(name, spec, AttentionSpec)
            if not group.prefix_cacheable or not group.enable_kv_transfer or group.host_resident:
                raise refusal(f"a model with KV that vLLM keeps out of its prefix cache ({name})")
        groups.append(dict(group.kv_cache_specs))
    return groups


def page(spec: KVCacheSpec) -> Page | StatePage:
    return _state_page(spec) if is_state(spec) else _attention_page(spec)


def is_state(spec: KVCacheSpec) -> bool:
    return isinstance(spec, MambaSpec)


def is_replicated(spec: KVCacheSpec) -> bool:
    """Whether every tensor-parallel rank has the same bytes. MLA's heads share one latent."""
    return isinstance(spec, MLAAttentionSpec)


def _require_kind(layer: str, spec: KVCacheSpec, *attention: type) -> None:
    require_no_indexer(layer)
    # Subclasses (sinks, ring buffers, hidden states) each change what a block means.
    kind = type(spec)
    is_ascends = kind.__module__.startswith("vllm_ascend.") and kind.__name__ in _ASCEND_KINDS
    if kind not in (*attention, MLAAttentionSpec, MambaSpec) and not is_ascends:
        raise refusal(f"a model with {kind.__name__} layers ({layer})")


def _attention_page(spec: AttentionSpec) -> Page:
    return Page(spec.num_kv_heads, spec.block_size, spec.real_page_size_bytes)


def _state_page(spec: MambaSpec) -> StatePage:
    pieces = list(zip(spec.shapes, spec.dtypes, strict=True))
    contents = " and ".join(f"{dtype} {tuple(shape)}" for shape, dtype in pieces)
    size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in pieces)
    return StatePage(spec.block_size, contents.replace("torch.", ""), size, spec.page_size_bytes)
