"""Refuses the flags and kinds of model that we cannot cache correctly under SGLang."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from sglang.srt.layers.dp_attention import is_dp_attention_enabled

from ucm_adapt.compat.activation import is_active
from ucm_adapt.compat.matrix import flag, variant
from ucm_adapt.compat.switch import patching_enabled
from ucm_adapt.errors import CompatibilityError, UnsupportedError
from ucm_adapt.sglang.runtime import engine_settings
from ucm_adapt.sglang.runtime.launch import (
    features,
    launch_of,
    loops_layers,
    only_buffers,
    resolved,
    shards_pools,
    uses_paged_experts,
)
from ucm_adapt.sglang.runtime.refusals import LEAVE_OUT, cannot_cache, refusal
from ucm_adapt.sglang.startup import unused_backend
from ucm_adapt.sglang.startup.decode_support import refused_on_decode
from ucm_adapt.sglang.startup.model_support import require_output_of_last_token
from ucm_adapt.sglang.startup.pool_support import refused_pools
from ucm_adapt.store import StoreConfig

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    from ucm_adapt.sglang.runtime.pools import HostPool

_RUST_TREE = "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"


class _BuiltCache(NamedTuple):
    """Facts that the flags only predict, as the HiCache that SGLang has built shows them."""

    only_buffers: bool = False  # the host pool passes pages on and keeps none
    is_replicated: bool = False  # several ranks hold the same KV pages


_NOT_BUILT_YET = _BuiltCache()


def require_ranks_in_step(scheduler: Scheduler) -> None:
    """Refuses a launch whose ranks would not all build the backend at the same time.

    Building the backend is a collective call, so the ranks that did would wait for ever.
    """
    if launch_of(scheduler).elastic_ep_backend:
        raise refusal("elastic expert parallelism (--elastic-ep-backend)")
    if _is_running(scheduler) and is_dp_attention_enabled():
        raise UnsupportedError("with data-parallel attention, name ucm-adapt at the server's start")
    # A stage passes the request to attach on to the next one only after it has handled it.
    if _is_running(scheduler) and resolved().pipeline_ranks > 1:
        raise UnsupportedError("with pipeline parallelism, name ucm-adapt at the server's start")


def require_empty_cache(scheduler: Scheduler, host: HostPool) -> None:
    """Refuses to attach the backend to a running server that has anything cached.

    We have not keyed the requests that left those pages, and SGLang could still save the pages.
    """
    if _is_running(scheduler):
        tree: UnifiedRadixCache = scheduler.tree_cache
        if tree.evictable_size() or tree.protected_size() or host.available_size() < host.size:
            raise UnsupportedError("ucm-adapt needs an empty cache: call /flush_cache, then attach")


def require_supported_launch(
    scheduler: Scheduler,
    controller: HiCacheController,
    config: HiCacheStorageConfig,
    store: StoreConfig,
) -> None:
    """Applies the rules for flags, once SGLang has built the model and the host pools."""
    built = _BuiltCache(
        only_buffers=_only_buffers(controller),
        is_replicated=is_replicated(config) and config.tp_size > 1,
    )
    require_supported_flags(scheduler, store, built)
    if not resolved().offloads_decoded_pages:  # which needs no radix tree
        unused_backend.require_enabled_tree()
    model = scheduler.tp_worker.model_runner.model
    require_output_of_last_token(model, embeds=not scheduler.model_config.is_generation)


def require_supported_flags(
    scheduler: Scheduler, store: StoreConfig, built: _BuiltCache = _NOT_BUILT_YET
) -> None:
    """Applies the rules that need only the flags, and names all that they refuse in one error.

    This also runs before the weights load, so it must not read the scheduler's worker or pools.
    """
    if patching_enabled() and not is_active("sglang"):
        raise CompatibilityError(
            "ENABLE_UCM_PATCH is set, but SGLang has not applied our plugin: look for its error "
            "earlier in this log, or add ucm_adapt to SGLANG_PLUGINS"
        )
    launch = launch_of(scheduler)
    needs_patches = {
        "a decode server (--disaggregation-mode decode)": launch.disaggregation_mode == "decode",
        "LoRA adapters (--enable-lora)": scheduler.enable_lora,
        "a multimodal model": scheduler.model_config.is_multimodal,
        "a server with --enable-return-hidden-states": features().hidden_states == "full",
    }
    for what, is_used in needs_patches.items():
        if is_used and not is_active("sglang"):
            raise UnsupportedError(f"ucm-adapt can cache {what} only with ENABLE_UCM_PATCH=1")

    refused = _refused_flags(scheduler, built)
    refused += refused_pools(
        scheduler.model_config,
        resolved(),
        store,
        speculation=scheduler.spec_algorithm,
        is_sharded=shards_pools(),
        is_replicated=built.is_replicated,
    )
    refused += refused_on_decode(
        scheduler.model_config, launch, resolved(), scheduler.spec_algorithm
    )
    refused += [cannot_cache(flag) for flag in engine_settings.refused()]
    if refused:
        raise UnsupportedError("\n".join(refused))


def _refused_flags(scheduler: Scheduler, built: _BuiltCache = _NOT_BUILT_YET) -> list[str]:
    """Returns a line for each refused flag. The table maps (what, remedy) to whether it is set."""
    launch, flags, enabled = launch_of(scheduler), resolved(), features()
    refused = {
        # The stages would each take their own hit, and so run different batches.
        ("pipeline parallelism (--pp-size above 1) on this release", "upgrade SGLang"): (
            flags.pipeline_ranks > 1 and not flag("sglang", "stages_agree_on_hits")
        ),
        # SGLang chooses this mode by itself on a GPU that shares the host's memory.
        ("--hicache-host-memory-mode buffer_only", "pass --hicache-host-memory-mode cache"): (
            only_buffers() or built.only_buffers
        ),
        # That tree hashes pages in Rust, where our patch cannot add the salt to the hash.
        ("the Rust radix tree of this release", f"unset {_RUST_TREE}"): (
            not HASHES_SALTS and os.environ.get(_RUST_TREE) == "rust"
        ),
        # A router derives the hashes in an adapter's KV events from the adapter's name, but we key
        # the adapter by its weights instead.
        ("LoRA adapters with --kv-events-config", "start without one of the two"): (
            scheduler.enable_lora and launch.kv_events_config
        ),
        # Each of these three changes the KV through something that the namespace cannot see, as it
        # is in neither the weights nor the model's configuration.
        ("--forward-hooks", LEAVE_OUT): launch.forward_hooks,
        ("--kt-weight-path", LEAVE_OUT): launch.kt_weight_path,
        ("--training-free-loop", LEAVE_OUT): loops_layers(scheduler),
        # With either of these, the model holds only the experts in use, so the fingerprint would
        # miss the others.
        ("--enable-paged-experts", LEAVE_OUT): uses_paged_experts(),
        ("--load-format expert_pack", LEAVE_OUT): launch.load_format == "expert_pack",
        # SGLang keeps these two outputs beside each token's KV on the device. A load restores only
        # the KV, and leaves these outputs unfilled.
        ("a server with --enable-return-routed-experts", LEAVE_OUT): enabled.routed_experts,
        ("a server with --enable-return-indexer-topk", LEAVE_OUT): enabled.indexer_topk,
    }
    return [cannot_cache(*feature) for feature, is_used in refused.items() if is_used]


def replicated_if_mla(config: HiCacheStorageConfig) -> bool:
    return bool(config.is_mla_model)


def replicated_as_declared(config: HiCacheStorageConfig) -> bool:
    return bool(config.is_rank_replicated)


def _only_buffers(controller: HiCacheController) -> bool:
    return flag("sglang", "has_host_memory_mode") and controller.host_memory_mode == "buffer_only"


def _is_running(scheduler: Scheduler) -> bool:
    """Whether the backend is being attached to a running server.

    At a server's start, the backend is built inside the tree's constructor, before the scheduler
    has a `tree_cache`. A decode server's offload builds it later, but only ever at the start.
    """
    return "tree_cache" in vars(scheduler) and not resolved().offloads_decoded_pages


# Whether every rank has the same KV pages, as with MLA. Only the first rank then saves them.
is_replicated = variant("sglang", replicated_if_mla, replicated_as_declared)
# Whether SGLang's own page hashes cover a request's salt and `extra_key`.
HASHES_SALTS = flag("sglang", "hashes_salts")
