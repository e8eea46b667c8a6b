"""Says which launches and models we can cache correctly, and refuses the others by name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.activation import is_active
from ucm_adapt.compat.matrix import flag
from ucm_adapt.compat.switch import patching_enabled
from ucm_adapt.errors import CompatibilityError, UnsupportedError
from ucm_adapt.vllm.sparse.support import cascades, uses_context_parallelism
from ucm_adapt.vllm.startup import engine_settings, speculation

if TYPE_CHECKING:
    import torch
    from vllm.config import CacheConfig, ModelConfig, ParallelConfig, VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

_ATTENTION_TYPES = {"attention", "full_attention", "sliding_attention"}

# Whether a connector can name a request whose load failed, and not only the blocks.
FAILS_REQUESTS = flag("vllm", "has_failed_recving")


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"ucm-adapt cannot cache {what}: start without it, or without UCMConnector"
    )


def require_patches(what: str) -> None:
    if not is_active("vllm"):
        raise UnsupportedError(f"ucm-adapt can cache {what} only with ENABLE_UCM_PATCH=1: set it")


def require_plugin() -> None:
    """Refuses a launch that asks for the patches, but in which our plugin has not applied them."""
    if patching_enabled() and not is_active("vllm"):
        raise CompatibilityError(
            "ENABLE_UCM_PATCH is set, but vLLM did not load our plugin: "
            "add ucm_adapt to VLLM_PLUGINS, or unset that variable"
        )


def require_supported_launch(
    config: VllmConfig, kv_cache_config: KVCacheConfig | None = None
) -> None:
    """Refuses a launch whose flags or model we cannot cache, and names each cause.

    `kv_cache_config` is None until vLLM has planned its KV cache. Until then, the model's
    configuration has to show whether there are Mamba-family layers.
    """
    require_plugin()
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    if model.enable_sleep_mode:
        require_patches("sleep mode (--enable-sleep-mode)")
    if config.weight_transfer_config is not None:
        require_patches("live weight updates (--weight-transfer-config)")
    method = speculation.unsupported_method(config)
    features = {
        f"speculative decoding by {method}": method is not None,
        **dict.fromkeys(engine_settings.refused(config), True),
        # Each server would calculate its own scales, from its first batch.
        "--calculate-kv-scales": _calculates_scales(cache),
        "states that are replayed (--use-replayssm)": _replays_states(cache),
        "a pooling model (--runner pooling)": model.runner_type == "pooling",
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        "non-causal attention (use_non_causal)": config.attention_config.use_non_causal,
        # vLLM finds a batch's common prefix from the blocks' reference counts, and would take one
        # of our pins for a request that shares the block.
        "cascade attention (--no-disable-cascade-attn)": cascades(model),
        # vllm-ascend has its own model runner, and so its own way to divide a block among ranks.
        "context parallelism on an NPU": (
            config.device_config.device_type == "npu" and uses_context_parallelism(parallel)
        ),
        "elastic expert parallelism (--enable-elastic-ep)": parallel.enable_elastic_ep,
        # Each rank then runs a scheduler, and the ranks would disagree on when a lookup had ended.
        "--distributed-executor-backend external_launcher": (
            parallel.distributed_executor_backend == "external_launcher"
        ),
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise refusal(" or ".join(used))
    if _has_ngrams_on_v1_runner(config):
        raise UnsupportedError(
            "the V1 model runner keeps the tokens for this model's n-gram embeddings where a load "
            "cannot restore them: set VLLM_USE_V2_MODEL_RUNNER=1"
        )
    if kv_cache_config is None:
        has_states = declares_states(config)
    else:
        has_states = kv_cache_config.has_mamba_layers
    if has_states:
        _require_savable_states(config)


def require_supported_layers(config: VllmConfig) -> None:
    """Refuses a model by its layers' classes, which are known before weights load."""
    from vllm.model_executor.layers.attention import (
        PrefillPrefixLMAttention,
        RSWAAttention,
        StaticSinkAttention,
    )

    # With --disable-hybrid-kv-cache-manager, vLLM can keep the KV of R-SWA and sink layers as it
    # does that of full attention, which we can cache.
    has_own_groups = not config.scheduler_config.disable_hybrid_kv_cache_manager
    for name, layer in config.compilation_config.static_forward_context.items():
        if isinstance(layer, PrefillPrefixLMAttention):
            raise refusal(f"a model whose prompt attends both ways ({name})")
        if has_own_groups and isinstance(layer, (RSWAAttention, StaticSinkAttention)):
            raise refusal(f"a model with {type(layer).__name__} layers ({name})")
    _require_replayed_windows(config)


def _require_replayed_windows(config: VllmConfig) -> None:
    """Where DeepSeek V4.1 cannot replay, as on some AMD GPUs, vLLM caches its windows instead.

    But the flag can still make its last layers skip most of a prompt, which leaves those unfilled.
    """
    if not flag("vllm", "has_replay_start") or not config.cache_config.swa_bounded_replay:
        return
    if config.model_config.hf_config.model_type not in ("deepseek_v41", "deepseek_v41_text"):
        return
    from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

    for layer in config.compilation_config.static_forward_context.values():
        if isinstance(layer, DeepseekV4SWACache) and not layer.bounded_replay:
            raise UnsupportedError(
                "vLLM cannot replay this model's sliding window here, and may not compute all of "
                "it either: add --no-swa-bounded-replay"
            )


def require_fixed_scales(model: torch.nn.Module, config: ModelConfig) -> None:
    """Refuses a model whose RoPE depends on the length of a forward pass. It needs no weights.

    A draft model is exempt, because its KV cannot change an answer.
    """
    from ucm_adapt.model import length_scaling

    if config.runner_type != "draft":
        length_scaling.require_fixed_scales(model, config.max_model_len, "--max-model-len")


def _has_ngrams_on_v1_runner(config: VllmConfig) -> bool:
    if not flag("vllm", "ngrams_on_v1_runner"):
        return False
    from vllm.config.engram import model_has_engram_layers

    return bool(model_has_engram_layers(config.model_config) and not config.use_v2_model_runner)


def _require_savable_states(config: VllmConfig) -> None:
    """Refuses a Mamba-family launch in which vLLM keeps no state at a block's boundary."""
    if not config.cache_config.enable_prefix_caching:
        raise UnsupportedError(
            "a Mamba-family model keeps no state to save without --enable-prefix-caching: add it"
        )
    if not _aligns_states(config.cache_config):
        raise UnsupportedError("ucm-adapt needs --mamba-cache-mode align for this model")
    require_hybrid_recovery()
    if speculation.has_draft(config):
        require_sound_states_with_a_draft()


def require_hybrid_recovery() -> None:
    """Refuses a model with windowed groups if vLLM could not recover from a failed load.

    Where a connector can report only failed blocks, that needs patches/failure_recovery.py.
    """
    if not FAILS_REQUESTS:
        require_patches("a hybrid or sliding-window model, on this release,")


def require_sound_states_with_a_draft() -> None:
    if flag("vllm", "drafts_misplace_states"):
        raise refusal("a Mamba-family model with a draft, whose states this release misplaces")


def declares_states(config: VllmConfig) -> bool:
    """Whether the model's configuration shows Mamba-family layers."""
    model: ModelConfig | None = config.model_config
    if model is None or not (model.is_hybrid or model.is_attention_free):
        return False
    # A hybrid architecture can be configured with attention alone.
    types = model.hf_text_config.to_dict().get("layer_types")
    return not (types and _ATTENTION_TYPES.issuperset(types))


def ranks_of_a_model(parallel: ParallelConfig) -> int:
    """How many ranks hold one copy of the model. Data-parallel copies are not counted."""
    stage = parallel.tensor_parallel_size * parallel.prefill_context_parallel_size
    return int(stage * parallel.pipeline_parallel_size)


def _calculates_scales(cache: CacheConfig) -> bool:
    return flag("vllm", "has_calculate_kv_scales") and bool(cache.calculate_kv_scales)


def _replays_states(cache: CacheConfig) -> bool:
    return flag("vllm", "has_use_replayssm") and bool(cache.use_replayssm)


def _aligns_states(cache: CacheConfig) -> bool:
    """Whether vLLM keeps states at the ends of blocks, as it always does where it has no modes."""
    return not flag("vllm", "has_mamba_cache_mode") or bool(cache.mamba_cache_mode == "align")
