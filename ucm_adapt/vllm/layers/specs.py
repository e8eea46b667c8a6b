"""Fills in each layer's record from its `KVCacheSpec`, and from its cache group."""

from __future__ import annotations

import dataclasses
import inspect
from typing import TYPE_CHECKING

from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

from ucm_adapt.compat.matrix import flag, variant
from ucm_adapt.vllm.layers import managers, pages
from ucm_adapt.vllm.layers.record import Kind, Layer
from ucm_adapt.vllm.startup.support import refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

# vLLM defines each kind of spec in this module. These are the ones that we have read. The others,
# such as those for sinks or for hidden states, change what a block means.
_SPECS_MODULE = "vllm.v1.kv_cache_interface"
_LATENT_SPECS = {"MLAAttentionSpec", "SlidingWindowMLASpec"}
_KNOWN_SPECS = {
    *("AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec", "ChunkedLocalAttentionSpec"),
    *("CircularBufferSpec", "KpoolTailSpec", "MambaSpec", *_LATENT_SPECS),
}
# vllm-ascend's subclasses for plain layers, which only add what its kernels need to know.
_ASCEND_SPECS = {"FullAttentionSpec", "SlidingWindowSpec", "AscendMLAAttentionSpec"}


def layers_by_group(kv_cache_config: KVCacheConfig, dcp_size: int = 1) -> list[dict[str, Layer]]:
    """Returns each cache group's layers by name, or refuses a kind of layer that we cannot cache.

    It needs no tensors and no weights. `dcp_size` is `--decode-context-parallel-size`.
    """
    return variant("vllm", groups_by_spec, groups_by_manager)(kv_cache_config, dcp_size)


def groups_by_spec(kv_cache_config: KVCacheConfig, dcp_size: int = 1) -> list[dict[str, Layer]]:
    """In these releases a group has one spec, which can wrap a spec for each layer."""
    from vllm.v1.kv_cache_interface import UniformTypeKVCacheSpecs
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    groups = []
    for group in kv_cache_config.kv_cache_groups:
        shared: KVCacheSpec = group.kv_cache_spec
        specs = dict.fromkeys(group.layer_names, shared)
        if isinstance(shared, UniformTypeKVCacheSpecs):
            specs = {name: shared.kv_cache_specs[name] for name in group.layer_names}
        is_on_host = flag("vllm", "has_host_resident") and group.host_resident
        is_withheld = flag("vllm", "has_rings") and not group.enable_kv_transfer
        layers = {}
        for name, spec in specs.items():
            _require_known(name, spec, is_reachable=not (is_on_host or is_withheld))
            manager = KVCacheSpecRegistry.get_manager_class(spec)
            is_cacheable = not flag("vllm", "has_rings") or shared.prefix_cacheable
            layers[name] = _layer(name, spec, manager, dcp_size, is_prefix_cacheable=is_cacheable)
        groups.append(layers)
    return groups


def groups_by_manager(kv_cache_config: KVCacheConfig, dcp_size: int = 1) -> list[dict[str, Layer]]:
    """In these releases a group has a spec for each layer, and names its manager."""
    groups = []
    for group in kv_cache_config.kv_cache_groups:
        is_reachable = group.enable_kv_transfer and not group.host_resident
        layers = {}
        for name, spec in group.kv_cache_specs.items():
            _require_known(name, spec, is_reachable=is_reachable)
            layers[name] = _layer(
                name, spec, group.manager_cls, dcp_size, is_prefix_cacheable=group.prefix_cacheable
            )
        groups.append(layers)
    return groups


def alignment(kv_cache_config: KVCacheConfig, config: VllmConfig) -> int:
    """The tokens in which every group ends a block, also one that this pipeline stage lacks."""
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

    scheduler_block_size, _ = resolve_kv_cache_block_sizes(kv_cache_config, config)
    return int(scheduler_block_size)


def is_replicated(spec: KVCacheSpec) -> bool:
    """Whether all tensor-parallel ranks are known to have equal KV.

    That is so if vLLM declares it, and under MLA, whose heads share a latent. Older releases do not
    declare it of a compressor's states, which are the only other user of MLA's windowed spec.
    """
    if not isinstance(spec, AttentionSpec):
        return False
    if type(spec).__name__ == "SlidingWindowMLASpec":
        return True
    return (flag("vllm", "has_max_tp_shards") and spec.max_tp_shards == 1) or _is_latent(spec)


def _require_known(layer: str, spec: KVCacheSpec, *, is_reachable: bool) -> None:
    if _package(spec) == "vllm_ascend":
        is_known = type(spec).__name__ in _ASCEND_SPECS
    else:
        is_known = _package(spec) == "vllm" and _declared_class(spec).__name__ in _KNOWN_SPECS
    if not is_known:
        raise refusal(f"a model with {type(spec).__name__} layers ({layer})")
    if not is_reachable:
        raise refusal(f"a model with KV that vLLM keeps from connectors ({layer})")


def _declared_class(spec: KVCacheSpec) -> type:
    """The class of the spec, or its base if a model or a backend has only added methods to that.

    Such methods say how kernels address the page, or where its scales lie. A subclass with fields
    of its own says something that we have not read.
    """
    bases = [each for each in type(spec).__mro__ if each.__module__ == _SPECS_MODULE]
    inherited = {name for base in bases for name in inspect.get_annotations(base)}
    has_own_fields = any(field.name not in inherited for field in dataclasses.fields(spec))
    return type(spec) if has_own_fields else bases[0]


def _layer(
    name: str, spec: KVCacheSpec, manager: type, dcp_size: int, *, is_prefix_cacheable: bool
) -> Layer:
    kind = managers.kind_of(manager, name)
    # Only two kinds can resume without stored KV: a ring is empty wherever a hit can end, and vLLM
    # refills an uncached sliding window by computing the hit's last tokens again.
    if not is_prefix_cacheable and kind not in (Kind.RING, Kind.SLIDING_WINDOW):
        raise refusal(f"a model with KV that vLLM keeps out of its prefix cache ({name})")
    return Layer(
        kind=kind,
        page=pages.page(spec),
        packing=_packing(spec),
        is_indexer=kind is Kind.FULL_ATTENTION and _is_indexer(spec),
        is_replicated=is_replicated(spec),
        token_shards=dcp_size if _is_dcp_sharded(spec) else 1,
        is_prefix_cacheable=is_prefix_cacheable,
    )


def _packing(spec: KVCacheSpec) -> str:
    if not isinstance(spec, AttentionSpec):
        return ""
    if _is_latent(spec) and (dtype := _cache_dtype(spec) or "").endswith("_mla"):
        return dtype  # vLLM has no mode for `fp8_ds_mla`, and counts it as plain fp8.
    mode: str = spec.kv_quant_mode.name.lower()
    return "" if mode in ("none", "fp8_per_tensor") else mode


def _is_indexer(spec: KVCacheSpec) -> bool:
    """Whether the layer is an indexer's cache, which uses `MLAAttentionSpec` for its one vector.

    Not every indexer declares its role. So any user of that spec counts, unless it is MLA itself.
    """
    if not isinstance(spec, MLAAttentionSpec):
        return False
    return (flag("vllm", "has_cache_role") and spec.cache_role == "indexer") or not _is_latent(spec)


def _is_latent(spec: KVCacheSpec) -> bool:
    """Whether the layer is MLA. Other caches of one vector a token use its spec too.

    Only an attention layer gives that spec a `cache_dtype_str`.
    """
    if _package(spec) == "vllm_ascend":
        return isinstance(spec, MLAAttentionSpec)
    return _declared_class(spec).__name__ in _LATENT_SPECS and _cache_dtype(spec) is not None


def _cache_dtype(spec: MLAAttentionSpec) -> str | None:
    dtype: str | None = spec.cache_dtype_str
    return dtype


def _is_dcp_sharded(spec: KVCacheSpec) -> bool:
    if flag("vllm", "has_dcp_sharded"):
        return bool(spec.dcp_sharded)
    return isinstance(spec, AttentionSpec)


def _package(spec: KVCacheSpec) -> str:
    return type(spec).__module__.partition(".")[0]
