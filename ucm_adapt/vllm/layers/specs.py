"""Fills in each layer's record from its `KVCacheSpec`, and from its cache group."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

from ucm_adapt.compat.matrix import flag, variant
from ucm_adapt.vllm.layers import managers, pages
from ucm_adapt.vllm.layers.record import Kind, Layer
from ucm_adapt.vllm.startup.support import refusal

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

# The classes of spec that we have read, by the package that defines them. A class has to match
# exactly, because a subclass (for sinks, or for hidden states) can change what a block means.
_LATENT_SPECS = {"MLAAttentionSpec", "SlidingWindowMLASpec", "SelfAddressedMLASpec"}
_KNOWN_SPECS = {
    "vllm": {
        *("AttentionSpec", "FullAttentionSpec", "SlidingWindowSpec", "ChunkedLocalAttentionSpec"),
        *("CircularBufferSpec", "MambaSpec", *_LATENT_SPECS),
    },
    # These only add what vllm-ascend's kernels need to know.
    "vllm_ascend": {"FullAttentionSpec", "SlidingWindowSpec", "AscendMLAAttentionSpec"},
}


def layers_by_group(kv_cache_config: KVCacheConfig, dcp_size: int = 1) -> list[dict[str, Layer]]:
    """Returns each cache group's layers by name, or refuses a kind of layer that we cannot cache.

    It needs no tensors and no weights. `dcp_size` is `--decode-context-parallel-size`.
    """
    groups = variant("vllm", groups_by_spec, groups_by_manager)(kv_cache_config, dcp_size)
    for group in groups:
        for name, layer in group.items():
            if not layer.is_prefix_cacheable:
                raise refusal(f"a model with KV that vLLM keeps out of its prefix cache ({name})")
    return groups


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
            kind = managers.kind_of(KVCacheSpecRegistry.get_manager_class(spec), name)
            is_cacheable = not flag("vllm", "has_rings") or shared.prefix_cacheable
            layers[name] = _layer(spec, kind, dcp_size, is_prefix_cacheable=is_cacheable)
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
            kind = managers.kind_of(group.manager_cls, name)
            layers[name] = _layer(spec, kind, dcp_size, is_prefix_cacheable=group.prefix_cacheable)
        groups.append(layers)
    return groups


def alignment(kv_cache_config: KVCacheConfig, config: VllmConfig) -> int:
    """The tokens in which every group ends a block, also one that this pipeline stage lacks."""
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes

    scheduler_block_size, _ = resolve_kv_cache_block_sizes(kv_cache_config, config)
    return int(scheduler_block_size)


def is_replicated(spec: KVCacheSpec) -> bool:
    """Whether all tensor-parallel ranks are known to have equal KV.

    That is so if vLLM declares it, and under MLA, whose heads share a latent.
    """
    if not isinstance(spec, AttentionSpec):
        return False
    return (flag("vllm", "has_max_tp_shards") and spec.max_tp_shards == 1) or _is_latent(spec)


def _require_known(layer: str, spec: KVCacheSpec, *, is_reachable: bool) -> None:
    if type(spec).__name__ not in _KNOWN_SPECS.get(_package(spec), ()):
        raise refusal(f"a model with {type(spec).__name__} layers ({layer})")
    if not is_reachable:
        raise refusal(f"a model with KV that vLLM keeps from connectors ({layer})")


def _layer(spec: KVCacheSpec, kind: Kind, dcp_size: int, *, is_prefix_cacheable: bool) -> Layer:
    return Layer(
        kind=kind,
        page=pages.page(spec),
        is_indexer=kind is Kind.FULL_ATTENTION and _is_indexer(spec),
        is_replicated=is_replicated(spec),
        token_shards=dcp_size if _is_dcp_sharded(spec) else 1,
        is_prefix_cacheable=is_prefix_cacheable,
    )


def _is_indexer(spec: KVCacheSpec) -> bool:
    """Not every indexer declares its role, but each has MLA's spec without being MLA."""
    if not isinstance(spec, MLAAttentionSpec):
        return False
    return (flag("vllm", "has_cache_role") and spec.cache_role == "indexer") or not _is_latent(spec)


def _is_latent(spec: KVCacheSpec) -> bool:
    """Whether the layer is MLA. Other caches of one vector a token use its spec too.

    Only an attention layer gives that spec a `cache_dtype_str`.
    """
    if _package(spec) == "vllm_ascend":
        return isinstance(spec, MLAAttentionSpec)
    return type(spec).__name__ in _LATENT_SPECS and _has_cache_dtype(spec)


def _has_cache_dtype(spec: MLAAttentionSpec) -> bool:
    return spec.cache_dtype_str is not None


def _is_dcp_sharded(spec: KVCacheSpec) -> bool:
    if flag("vllm", "has_dcp_sharded"):
        return bool(spec.dcp_sharded)
    return isinstance(spec, AttentionSpec)


def _package(spec: KVCacheSpec) -> str:
    return type(spec).__module__.partition(".")[0]
