"""What we can cache correctly under SGLang. Other launches are refused by name."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from sglang.srt.layers.dp_attention import is_dp_attention_enabled

from ucm_adapt.compat.activation import is_active
from ucm_adapt.compat.matrix import variant
from ucm_adapt.compat.switch import patching_enabled
from ucm_adapt.errors import CompatibilityError, UnsupportedError
from ucm_adapt.sglang.launch import launch_of, loops_layers
from ucm_adapt.store import StoreConfig

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    from ucm_adapt.sglang.pools import HostPool

_SMALL_PAGE = 16


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"ucm-adapt cannot cache {what}: start without it, or with another storage backend"
    )


def require_ranks_in_step(scheduler: Scheduler) -> None:
    """All the ranks have to reach our start together, or some would wait for ever."""
    if launch_of(scheduler).elastic_ep_backend:
        raise refusal("elastic expert parallelism (--elastic-ep-backend)")
    if _is_running(scheduler) and is_dp_attention_enabled():
        raise UnsupportedError("with data-parallel attention, name ucm-adapt at the server's start")


def require_empty_cache(scheduler: Scheduler, host: HostPool) -> None:
    """What a running server has cached was not keyed by us, and SGLang could yet save it."""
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
    if patching_enabled() and not is_active("sglang"):
        raise CompatibilityError(
            "ENABLE_UCM_PATCH is set, but SGLang has not applied our plugin: look for its error "
            "earlier in this log, or add ucm_adapt to SGLANG_PLUGINS"
        )
    needs_patches = {
        "LoRA adapters (--enable-lora)": scheduler.enable_lora,
        "a multimodal model": scheduler.model_config.is_multimodal,
    }
    for what, is_used in needs_patches.items():
        if is_used and not is_active("sglang"):
            raise UnsupportedError(f"ucm-adapt can cache {what} only with ENABLE_UCM_PATCH=1")

    launch = launch_of(scheduler)
    speculation = scheduler.spec_algorithm
    features = {
        "speculative decoding with a draft model": (
            not speculation.is_none() and not speculation.is_ngram()
        ),
        "pipeline parallelism (--pp-size above 1)": config.pp_size > 1,
        "context parallelism": config.attn_cp_size > 1 or launch.decode_context_ranks > 1,
        "--hicache-host-memory-mode buffer_only": _only_buffers(controller),
        "--disaggregation-mode decode": launch.disaggregation_mode == "decode",
        "the Rust radix tree of this release": not HASHES_SALTS and _has_rust_tree(),
        # A router works an adapter's event hashes out from its name, which we replace.
        "LoRA adapters with --kv-events-config": (
            scheduler.enable_lora and launch.kv_events_config
        ),
        # One rank saves a latent page for all, so the others need a stage that they share.
        "latent attention over several ranks in the pipeline Cache alone": (
            is_replicated(config) and config.tp_size > 1 and not store.is_shared
        ),
        # Each changes the KV through something in neither the weights nor the configuration.
        "--forward-hooks": launch.forward_hooks,
        "--kt-weight-path": launch.kt_weight_path,
        "--training-free-loop": loops_layers(scheduler),
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise refusal(" or ".join(used))


def launch_warnings(controller: HiCacheController, config: HiCacheStorageConfig) -> list[str]:
    warnings = []
    if config.tp_lcm_size:
        warnings.append("tp_lcm_size has no effect: only servers of one --tp-size share pages")
    if controller.page_size < _SMALL_PAGE:
        warnings.append(
            f"--page-size {controller.page_size} makes every block that small, and storage slow: "
            "use 64 or more if the model allows it"
        )
    return warnings


def replicates_latents(config: HiCacheStorageConfig) -> bool:
    return bool(config.is_mla_model)


def says_what_is_replicated(config: HiCacheStorageConfig) -> bool:
    return bool(config.is_rank_replicated)


def keeps_host_pages(controller: HiCacheController) -> bool:
    return False


def may_only_buffer(controller: HiCacheController) -> bool:
    return bool(controller.host_memory_mode == "buffer_only")


def hashes_tokens_alone() -> bool:
    return False


def hashes_salts() -> bool:
    return True


def _is_running(scheduler: Scheduler) -> bool:
    """At the start, the tree is what is being built."""
    return "tree_cache" in vars(scheduler)


def _has_rust_tree() -> bool:
    """It hashes pages natively, out of our reach."""
    return os.environ.get("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND") == "rust"


# Whether every rank has the same KV pages, of which the first alone saves any.
is_replicated = variant("sglang", replicates_latents, says_what_is_replicated)
_only_buffers = variant("sglang", keeps_host_pages, may_only_buffer)
HASHES_SALTS = variant("sglang", hashes_tokens_alone, hashes_salts)()
