"""Refuses the launches that sparse attention cannot run with, and names the cause."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ucm_adapt.compat.activation import is_active
from ucm_adapt.compat.matrix import flag
from ucm_adapt.compat.switch import is_on
from ucm_adapt.errors import ConfigError, UnsupportedError

if TYPE_CHECKING:
    from vllm.config import ModelConfig, ParallelConfig, VllmConfig


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"sparse attention cannot run with {what}: start without it, or without ucm_sparse_config"
    )


def require_supported_launch(config: VllmConfig) -> None:
    if not is_active("vllm"):
        raise UnsupportedError("ucm_sparse_config needs ENABLE_UCM_PATCH=1: set it")
    if os.environ.get("ENABLE_SPARSE") and not is_on("ENABLE_SPARSE"):
        raise ConfigError("ENABLE_SPARSE is off, but ucm_sparse_config is set: remove one of them")
    model = config.model_config
    features = {
        # A step would verify several tokens, and only the device knows how many were accepted.
        "speculative decoding": config.speculative_config is not None,
        "multi-head latent attention (MLA)": model.use_mla,
        "cascade attention (--no-disable-cascade-attn)": cascades(model),
        "context parallelism": uses_context_parallelism(config.parallel_config),
        "micro-batches (--enable-dbo)": config.parallel_config.use_ubatching,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "VLLM_BATCH_INVARIANT": is_on("VLLM_BATCH_INVARIANT"),
        # The next two mask by a token's position, which a narrowed block table changes.
        "a model whose images attend both ways": model.is_mm_prefix_lm,
        "a model with a window over its output alone (R-SWA)": model.rswa_window is not None,
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise refusal(" or ".join(used))


def uses_context_parallelism(parallel: ParallelConfig) -> bool:
    return bool(parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1)


def cascades(model: ModelConfig) -> bool:
    """Whether the launch may use cascade attention, which reads a shared prefix only once."""
    return flag("vllm", "has_disable_cascade_attn") and not model.disable_cascade_attn
