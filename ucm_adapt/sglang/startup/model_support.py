"""Refuses a model whose KV or output cannot be cached, which only the built model can show."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.errors import UnsupportedError
from ucm_adapt.model import length_scaling
from ucm_adapt.model.length_scaling import Rescaling

if TYPE_CHECKING:
    import torch
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.managers.scheduler import Scheduler


def require_length_independent_kv(scheduler: Scheduler) -> None:
    """A prefix has to have the same KV in a short request as in a long one."""
    runner = scheduler.tp_worker.model_runner
    backends = [runner.prefill_attention_backend_str, runner.decode_attention_backend_str]
    require_plain_attention(backends)
    require_fixed_scales(runner.model, scheduler.model_config)


def require_plain_attention(backends: list[str]) -> None:
    """Refuses the backends that scale attention, or make it sparse, by the request's length."""
    for backend in backends:
        if backend.startswith(("dual_chunk", "minicpm")):
            raise UnsupportedError(
                f"ucm-adapt cannot cache a model that runs with the attention backend {backend}, "
                "which makes a prefix's KV depend on the length of its request: serve this model "
                "with another storage backend"
            )


def require_fixed_scales(model: torch.nn.Module, config: ModelConfig) -> None:
    """Refuses a context length at which the model would rescale positions for long requests.

    The check reads only the layers' attributes, so it can run before they have weights.
    """
    from sglang.srt.layers.rotary_embedding.rope_variant import Phi3LongRoPEScaledRotaryEmbedding

    # In SGLang's LongRoPE, one position beyond the trained length gives the long factors to every
    # token in the same batch.
    long_ropes = [
        Rescaling("LongRoPE", layer.original_max_position_embeddings)
        for layer in model.modules()
        if isinstance(layer, Phi3LongRoPEScaledRotaryEmbedding)
    ]
    length_scaling.require_fixed_scales(model, config.context_len, "--context-length", long_ropes)


def require_output_of_last_token(model: torch.nn.Module, embeds: bool) -> None:
    """Refuses a model that needs a forward pass over the tokens that a load would skip.

    `embeds` says whether the server returns embeddings rather than generated text. SGLang turns its
    radix cache off for most of the models that are refused here, but not for all of them.
    """
    from sglang.srt.layers.pooler import Pooler, PoolingType
    from sglang.srt.layers.radix_attention import AttentionType, RadixAttention

    for layer in model.modules():
        if isinstance(layer, RadixAttention) and layer.attn_type == AttentionType.ENCODER_ONLY:
            what = "with bidirectional attention, whose KV depends on the tokens that follow"
        elif embeds and isinstance(layer, Pooler) and layer.pooling_type != PoolingType.LAST:
            what = f"with {layer.pooling_type.name} pooling, which reads tokens that a load skips"
        else:
            continue
        raise UnsupportedError(
            f"ucm-adapt cannot cache a model {what}: serve it without --hicache-storage-backend"
        )
