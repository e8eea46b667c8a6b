"""Recognizes outputs that need a forward pass over every prompt token, which a load would skip."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import flag

if TYPE_CHECKING:
    from sglang.srt.managers.schedule_batch import Req


def needs_every_token(request: Req) -> bool:
    """Whether the request asks for such an output, and therefore must not load.

    A prompt's log-probabilities are such an output too, but SGLang limits that hit itself.
    """
    wants_hidden_states = request.return_hidden_states not in (False, None, "last")
    pools_chosen_tokens = (
        flag("sglang", "has_token_indices_to_pool") and request.token_indices_to_pool is not None
    )
    return wants_hidden_states or pools_chosen_tokens
