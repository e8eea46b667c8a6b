"""The fields of an SGLang server's namespace: all that its page hashes leave out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.matrix import installed_release
from ucm_adapt.model.configs import portable
from ucm_adapt.model.fingerprint import log_fingerprint_sources
from ucm_adapt.namespace.fields import base_fields
from ucm_adapt.sglang.namespace import sparse_attention
from ucm_adapt.sglang.namespace.drafts import draft_fields
from ucm_adapt.sglang.namespace.fingerprint import fingerprint_rank
from ucm_adapt.sglang.runtime import engine_settings, pools
from ucm_adapt.sglang.runtime.launch import resolved
from ucm_adapt.sglang.runtime.pool_records import is_of_draft

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler
    from transformers import PretrainedConfig


def rank_fields(scheduler: Scheduler, hosts: Mapping[str, pools.HostPool]) -> dict[str, Any]:
    """Returns what one rank contributes: its weights, attention backends and KV layout."""
    runner = scheduler.tp_worker.model_runner
    backends = [runner.prefill_attention_backend_str, runner.decode_attention_backend_str]
    log_fingerprint_sources(runner.model)
    return {
        "weights": fingerprint_rank(scheduler),
        "attention_backends": backends,
        # Every 8-bit KV type is held as bytes, so the layout does not tell the types apart.
        "kv_cache_dtype": str(runner.kv_cache_dtype),
        # A draft's own pools are not built yet at a server's start. Its fields decide their layout.
        "kv_layout": {
            name: pools.describe(name, host)
            for name, host in hosts.items()
            if not is_of_draft(name)
        },
        **sparse_attention.rank_fields(hosts, runner.device),
        **draft_fields(scheduler),
    }


def server_fields(
    scheduler: Scheduler,
    page_tokens: int,
    attention_ranks: int,
    ranks: Sequence[Mapping[str, Any]],
    user_text: str,
) -> dict[str, Any]:
    """Returns all the fields.

    `ranks` has every rank's `rank_fields`, and `user_text` is the setting `cache_namespace`.
    """
    model = scheduler.model_config
    release = installed_release("sglang")
    config: PretrainedConfig = model.hf_config
    fields = base_fields(
        # The whole release counts, since SGLang changes its pools even in patch releases.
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
    settings = engine_settings.namespace_fields(ranks, sparse_attention.is_used(ranks))
    return fields | _parallel_sizes() | settings


def _parallel_sizes() -> dict[str, int]:
    """The sizes that decide what a shard holds, besides `attention_ranks`, unless they are 1."""
    flags = resolved()
    sizes = {
        "pipeline_stages": flags.pipeline_ranks,
        "context_ranks": flags.prefill_context_ranks,
        "decode_context_ranks": flags.decode_context_ranks,
    }
    return {name: size for name, size in sizes.items() if size > 1}
