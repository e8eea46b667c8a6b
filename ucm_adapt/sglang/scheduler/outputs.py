"""Outputs that SGLang makes from every token of a prompt, and so cannot make after a load."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import variant
from ucm_adapt.errors import UnsupportedError

if TYPE_CHECKING:
    import torch
    from sglang.srt.managers.schedule_batch import Req


def needs_every_token(request: Req) -> bool:
    """Such a request loads nothing. For a prompt's log-probabilities, SGLang sees to that."""
    return request.return_hidden_states not in (False, None, "last") or _pools_chosen_tokens(
        request
    )


def require_output_of_last_token(model: torch.nn.Module, embeds: bool) -> None:
    """SGLang turns its radix cache off for most of the models that fail this, but not for all."""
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


def has_no_pooled_indices(request: Req) -> bool:
    return False


def may_pool_chosen_indices(request: Req) -> bool:
    return request.token_indices_to_pool is not None


_pools_chosen_tokens = variant("sglang", has_no_pooled_indices, may_pool_chosen_indices)
