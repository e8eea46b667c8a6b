"""Chooses the position at which vLLM should keep a Mamba-family state for us to save.

A prefill step leaves a state only where it ends, and vLLM would not end one where a later hit needs
it. We set `Request.shared_prefix_boundary`, which makes vLLM end a step there. A request has only
one such boundary, so when several reasons apply, the first below wins.
"""

from __future__ import annotations

from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.options import PlannerOptions
from ucm_adapt.vllm.planner.request_state import RequestState


def shared_prefix_boundary(
    request: RequestState, cached_tokens: int, groups: Groups, options: PlannerOptions
) -> int:
    """A position after the request's `cached_tokens`, or 0 if vLLM's own choice will do."""
    if not groups.recurrent:
        return 0
    tokens, may_save = len(request.inputs.tokens), request.save.may_save

    # The request lets us save only the start of its prompt, which needs a state at its end.
    limit = groups.align_down(request.params.max_saved_tokens)
    if may_save and cached_tokens < limit < tokens:
        return limit

    # A decode server will resume from the last boundary that leaves it a token to compute. If the
    # prompt ends on a boundary, that is the one before, and vLLM would keep only the last state.
    producer = request.save.producer
    if producer and producer.longest_hit > cached_tokens and tokens % groups.alignment == 0:
        return producer.longest_hit

    # Attention blocks are stored beyond the last stored state, so this prompt diverges there from
    # an earlier one. With a state at that point, the next prompt that shares the prefix will hit.
    lookup = request.lookup.best
    if lookup and lookup.full_attention_hit > cached_tokens:
        return lookup.full_attention_hit

    # vLLM would keep the prompt's only state inside a block, where we have no hash.
    longest_hit = groups.longest_hit(tokens, options.lookahead)
    if options.keeps_states_inside_blocks and may_save and longest_hit > cached_tokens:
        return longest_hit
    return 0
