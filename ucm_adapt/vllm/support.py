"""What we can cache correctly. Other launches are refused by name, and other requests bypass."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from vllm.v1.kv_cache_interface import AttentionSpec

from ucm_adapt.compat.matrix import variant
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.vllm.layout import Page

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec
    from vllm.v1.request import Request


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"ucm-adapt cannot cache {what}: start without it, or without UCMConnector"
    )


def require_supported_launch(config: VllmConfig) -> None:
    model, parallel = config.model_config, config.parallel_config
    features = {
        "speculative decoding (--speculative-config)": config.speculative_config is not None,
        "live weight updates (--weight-transfer-config)": config.weight_transfer_config is not None,
        "sleep mode (--enable-sleep-mode)": model.enable_sleep_mode,
        "a pooling model (--runner pooling)": model.runner_type == "pooling",
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        "non-causal attention (use_non_causal)": config.attention_config.use_non_causal,
        "--pipeline-parallel-size above 1": parallel.pipeline_parallel_size > 1,
        "--decode-context-parallel-size above 1": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size above 1": parallel.prefill_context_parallel_size > 1,
        "elastic expert parallelism (--enable-elastic-ep)": parallel.enable_elastic_ep,
        # Its ranks each run a scheduler, and they would disagree on when a lookup had ended.
        "--distributed-executor-backend external_launcher": (
            parallel.distributed_executor_backend == "external_launcher"
        ),
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise refusal(" or ".join(used))


def pages(kv_cache_config: KVCacheConfig) -> dict[str, Page]:
    """Each layer's page, for a model whose layers all keep plain, full attention."""
    layers = variant("vllm", groups_by_spec, groups_by_manager)(kv_cache_config)
    if len(kv_cache_config.kv_cache_groups) != 1:
        raise refusal(f"a model with {len(kv_cache_config.kv_cache_groups)} KV cache groups")
    return {name: _page(spec) for name, spec in layers.items()}


def groups_by_spec(kv_cache_config: KVCacheConfig) -> dict[str, AttentionSpec]:
    from vllm.v1.kv_cache_interface import FullAttentionSpec, UniformTypeKVCacheSpecs

    layers = {}
    for group in kv_cache_config.kv_cache_groups:
        shared: KVCacheSpec = group.kv_cache_spec
        specs = dict.fromkeys(group.layer_names, shared)
        if isinstance(shared, UniformTypeKVCacheSpecs):
            specs = shared.kv_cache_specs
        for name, spec in specs.items():
            layers[name] = _require_kind(name, type(spec), FullAttentionSpec, spec)
    return layers


def groups_by_manager(kv_cache_config: KVCacheConfig) -> dict[str, AttentionSpec]:
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

    layers = {}
    for group in kv_cache_config.kv_cache_groups:
        for name, spec in group.kv_cache_specs.items():
            _require_kind(name, group.manager_cls, FullAttentionManager, spec)
            layers[name] = _require_kind(name, type(spec), AttentionSpec, spec)
    return layers


def _require_kind(layer: str, kind: type, wanted: type, spec: KVCacheSpec) -> AttentionSpec:
    # Subclasses (MLA, sinks, ring buffers) each change what a block means.
    if kind is not wanted:
        raise refusal(f"a model with layers other than full attention ({layer}: {kind.__name__})")
    return spec


def _page(spec: AttentionSpec) -> Page:
    if spec.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise refusal(f"a quantised KV cache (--kv-cache-dtype; its elements are {spec.dtype})")
    return Page(spec.num_kv_heads, spec.block_size, spec.real_page_size_bytes)


def uncovered_input(request: Request) -> str | None:
    """An input that shapes the request's KV, and that our keys do not cover."""
    if request.lora_request is not None:
        return "a LoRA adapter"
    if request.mm_features:
        return "multimodal input"
    if request.prompt_embeds is not None:
        return "prompt embeddings"
    if request.resumable:
        return "streaming input"
    return None


def reads_unless_skipping(request: Request) -> bool:
    return not request.skip_reading_prefix_cache


def reads_unless_hit_limited(request: Request) -> bool:
    return not request.skip_reading_external_kv


# False for a request that needs its prompt computed, as for prompt log-probabilities.
may_load = variant("vllm", reads_unless_skipping, reads_unless_hit_limited)
