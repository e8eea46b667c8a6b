"""The fields of an SGLang server's namespace: all that its page hashes leave out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ucm_adapt.compat.matrix import installed_release
from ucm_adapt.keys import digest
from ucm_adapt.model.configs import portable
from ucm_adapt.model.fingerprint import log_fingerprint_sources
from ucm_adapt.namespace.fields import base_fields
from ucm_adapt.sglang.namespace import fingerprint as built
from ucm_adapt.sglang.runtime import engine_settings, pools

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from transformers import PretrainedConfig


def fingerprint(scheduler: Scheduler) -> str:
    """Of this rank's weights, and of the KV scales that a separate file can give."""
    from sglang.srt.layers.radix_attention import RadixAttention

    model: torch.nn.Module = scheduler.tp_worker.model_runner.model
    scales = [
        (layer.k_scale, layer.v_scale)
        for layer in model.modules()
        if isinstance(layer, RadixAttention)
    ]
    return digest(built.fingerprint(model).encode(), repr(_numbers(scales)).encode()).hex()


def rank_fields(scheduler: Scheduler, hosts: Mapping[str, pools.HostPool]) -> dict[str, Any]:
    runner = scheduler.tp_worker.model_runner
    backends = [runner.prefill_attention_backend_str, runner.decode_attention_backend_str]
    built.require_plain_attention(backends)
    built.require_fixed_scales(runner.model, scheduler.model_config)
    log_fingerprint_sources(runner.model)
    return {
        "weights": fingerprint(scheduler),
        "attention_backends": backends,
        # Its 8-bit kinds are all stored as bytes.
        "kv_cache_dtype": str(runner.kv_cache_dtype),
        "kv_layout": {name: pools.describe(name, host) for name, host in hosts.items()},
    }


def server_fields(
    scheduler: Scheduler,
    page_tokens: int,
    attention_ranks: int,
    ranks: Sequence[Mapping[str, Any]],
    user_text: str,
) -> dict[str, Any]:
    model = scheduler.model_config
    release = installed_release("sglang")
    config: PretrainedConfig = model.hf_config
    fields = base_fields(
        # SGLang changes its pools between releases that differ only in the third number.
        engine=f"sglang {release.base_version}",
        cache_namespace=user_text,
        block_tokens=page_tokens,
        dtype=model.dtype,
        quantization=model.quantization,
        model_config=portable(config.to_dict()),  # with --json-model-override-args applied
        max_model_len=model.context_len,
        ranks=ranks,
    )
    fields["attention_ranks"] = attention_ranks
    return fields | engine_settings.namespace_fields(ranks)


def _numbers(value: Any) -> object:
    """A tensor's text has its device in it."""
    if isinstance(value, (list, tuple)):
        return [_numbers(item) for item in value]
    return value.tolist() if isinstance(value, torch.Tensor) else value
