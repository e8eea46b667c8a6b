"""What we can cache correctly under SGLang. Other launches are refused by name."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from sglang.srt.configs.model_config import AttentionArch, is_deepseek_dsa, is_deepseek_v4
from sglang.srt.environ import envs
from sglang.srt.layers.dp_attention import is_dp_attention_enabled

from ucm_adapt.compat.activation import is_active
from ucm_adapt.compat.matrix import variant
from ucm_adapt.compat.switch import patching_enabled
from ucm_adapt.errors import CompatibilityError, UnsupportedError
from ucm_adapt.sglang.runtime import engine_settings
from ucm_adapt.sglang.runtime.launch import (
    features,
    has_unpatched_tokenizers,
    launch_of,
    loops_layers,
    only_buffers,
    resolved,
    shards_pools,
)
from ucm_adapt.sglang.scheduler import outputs
from ucm_adapt.sglang.startup import unused_backend as presence
from ucm_adapt.store import StoreConfig

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    from ucm_adapt.sglang.runtime.pools import HostPool

_SMALL_PAGE = 16
_LEAVE_OUT = "start without it, or with another storage backend"
_ANOTHER_BACKEND = "serve this model with another storage backend"
_RUST_TREE = "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"
_BUFFER_ONLY = "--hicache-host-memory-mode buffer_only", "pass --hicache-host-memory-mode cache"
# One rank saves a latent page for all, so the others need a stage that they share.
_REPLICAS_IN_MEMORY = (
    "latent attention over several ranks in the pipeline Cache alone",
    "add a Posix or Mooncake stage to store_pipeline",
)


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(_cannot_cache(what, _LEAVE_OUT))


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
    """The flags' rules, and those that what SGLang has built settles better than any flag."""
    require_supported_flags(scheduler, store)
    presence.require_enabled_tree()
    model = scheduler.tp_worker.model_runner.model
    outputs.require_output_of_last_token(model, embeds=not scheduler.model_config.is_generation)
    if _only_buffers(controller):
        raise UnsupportedError(_cannot_cache(*_BUFFER_ONLY))
    if is_replicated(config) and config.tp_size > 1 and not store.is_shared:
        raise UnsupportedError(_cannot_cache(*_REPLICAS_IN_MEMORY))


def require_supported_flags(scheduler: Scheduler, store: StoreConfig) -> None:
    """It runs before the weights load as well, so it reads nothing of a worker or a pool."""
    if patching_enabled() and not is_active("sglang"):
        raise CompatibilityError(
            "ENABLE_UCM_PATCH is set, but SGLang has not applied our plugin: look for its error "
            "earlier in this log, or add ucm_adapt to SGLANG_PLUGINS"
        )
    needs_patches = {
        "LoRA adapters (--enable-lora)": scheduler.enable_lora,
        "a multimodal model": scheduler.model_config.is_multimodal,
        "a server with --enable-return-hidden-states": features().hidden_states == "full",
    }
    for what, is_used in needs_patches.items():
        if is_used and not is_active("sglang"):
            raise UnsupportedError(f"ucm-adapt can cache {what} only with ENABLE_UCM_PATCH=1")

    refused = [*_refused_flags(scheduler), *_refused_pools(scheduler.model_config, store)]
    refused += [_cannot_cache(flag, _LEAVE_OUT) for flag in engine_settings.refused()]
    if refused:
        raise UnsupportedError("\n".join(refused))


def _refused_flags(scheduler: Scheduler) -> list[str]:
    launch, flags, has = launch_of(scheduler), resolved(), features()
    speculation = scheduler.spec_algorithm
    refused = {
        ("speculative decoding with a draft model (--speculative-algorithm)", _LEAVE_OUT): (
            not speculation.is_none() and not speculation.is_ngram()
        ),
        ("pipeline parallelism (--pp-size above 1)", _LEAVE_OUT): flags.pipeline_ranks > 1,
        ("context parallelism (--attn-cp-size or --dcp-size above 1)", _LEAVE_OUT): (
            flags.prefill_context_ranks > 1 or launch.decode_context_ranks > 1
        ),
        # SGLang chooses it unasked on a GPU that shares the host's memory.
        _BUFFER_ONLY: only_buffers(),
        ("--disaggregation-mode decode", "name ucm-adapt on the prefill server alone"): (
            launch.disaggregation_mode == "decode"
        ),
        # It hashes pages natively, out of our reach.
        ("the Rust radix tree of this release", f"unset {_RUST_TREE}"): (
            not HASHES_SALTS and os.environ.get(_RUST_TREE) == "rust"
        ),
        # A router works an adapter's event hashes out from its name, which we replace.
        ("LoRA adapters with --kv-events-config", "start without one of the two"): (
            scheduler.enable_lora and launch.kv_events_config
        ),
        # Each changes the KV through something in neither the weights nor the configuration.
        ("--forward-hooks", _LEAVE_OUT): launch.forward_hooks,
        ("--kt-weight-path", _LEAVE_OUT): launch.kt_weight_path,
        ("--training-free-loop", _LEAVE_OUT): loops_layers(scheduler),
        # Its experts are read from disk as they are needed, out of the fingerprint's sight.
        ("--load-format expert_pack", _LEAVE_OUT): launch.load_format == "expert_pack",
        # SGLang keeps these by a token's place in the device's pool, and no load fills them in.
        ("a server with --enable-return-routed-experts", _LEAVE_OUT): has.routed_experts,
        ("a server with --enable-return-indexer-topk", _LEAVE_OUT): has.indexer_topk,
    }
    return [_cannot_cache(*feature) for feature, is_used in refused.items() if is_used]


def _refused_pools(model: ModelConfig, store: StoreConfig) -> list[str]:
    """Only the pools that SGLang is sure to build. `pools` judges those that it then has."""
    flags = resolved()
    on_npu = flags.device == "npu"
    has_latents = model.attention_arch == AttentionArch.MLA
    replicates = has_latents and flags.attention_ranks > 1
    compresses = model.is_hybrid_swa and (
        is_deepseek_v4(model.hf_config) or model.full_attention_layer_ids is None
    )
    refused = {
        ("a model with compressed attention pools", _ANOTHER_BACKEND): compresses,
        ("a model with a sliding-window pool", "pass --disable-hybrid-swa-memory"): (
            model.is_hybrid_swa and not compresses and model.swa_attention_layer_ids
        ),
        # On an NPU, the indexer's keys are part of a latent page.
        ("a model with an indexer pool (DeepSeek sparse attention)", _ANOTHER_BACKEND): (
            has_latents and not compresses and is_deepseek_dsa(model.hf_config) and not on_npu
        ),
        ("--kv-cache-dtype mxfp8", "choose a type without block scales, such as fp8_e4m3"): (
            flags.kv_cache_dtype == "mxfp8" and not has_latents and not on_npu
        ),
        ("--enable-kv-cache-sharding", _LEAVE_OUT): replicates and shards_pools(),
        _REPLICAS_IN_MEMORY: replicates and not store.is_shared,
    }
    return [_cannot_cache(*feature) for feature, is_used in refused.items() if is_used]


def _cannot_cache(what: str, remedy: str) -> str:
    return f"ucm-adapt cannot cache {what}: {remedy}"


def launch_warnings(controller: HiCacheController, config: HiCacheStorageConfig) -> list[str]:
    warnings = []
    if not is_active("sglang"):
        warnings.append(
            "without ENABLE_UCM_PATCH=1, no request can opt out of the store: SGLang drops "
            'kv_transfer_params, and "extra_key": "ucm:bypass" is a key like any other'
        )
    elif envs.SGLANG_RUST_SERVER.get():
        warnings.append(
            "with SGLANG_RUST_SERVER, kv_transfer_params cannot opt a request out of the store: "
            "that server drops it"
        )
    elif has_unpatched_tokenizers():
        warnings.append(
            "with --tokenizer-worker-num above 1, kv_transfer_params cannot opt a request out of "
            'the store on this SGLang release: use "extra_key": "ucm:bypass"'
        )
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


# Whether every rank has the same KV pages, of which the first alone saves any.
is_replicated = variant("sglang", replicates_latents, says_what_is_replicated)
_only_buffers = variant("sglang", keeps_host_pages, may_only_buffer)
HASHES_SALTS = variant("sglang", hashes_tokens_alone, hashes_salts)()
