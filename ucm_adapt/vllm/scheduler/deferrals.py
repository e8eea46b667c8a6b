"""Makes vLLM defer a request when `get_num_new_matched_tokens` answers None, "ask again later".

Newer releases take any answer as a miss if the request's load has failed, or if the request limits
its hits, as one for prompt log-probabilities does. But we also defer such a request for other
reasons: to let another go first, without which the engine hangs, or to keep it off the blocks of a
layerwise load. So while we defer it, we clear the field that makes vLLM ignore our answer.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import flag, variant

if TYPE_CHECKING:
    from vllm.v1.request import Request

Restore = Callable[[], None]

# The requests whose `has_failed_kv_load` we have cleared, and have to set again.
_lifted: weakref.WeakSet[Request] = weakref.WeakSet()


def note_answer(request: Request, is_deferred: bool) -> None:
    """Call this with every answer that we give for a request."""
    if not flag("vllm", "has_failed_kv_load"):
        return
    if is_deferred and request.has_failed_kv_load:
        _lifted.add(request)
        request.has_failed_kv_load = False
    elif not is_deferred and request in _lifted:
        _lifted.remove(request)
        request.has_failed_kv_load = True


def lift_hit_limit(request: Request) -> Restore | None:
    """Call this when we defer a request, and call its result at the end of the step.

    The limit also bounds vLLM's local hit, so it has to be back before vLLM next sees the request.
    """
    if flag("vllm", "hit_limit_overrides_deferral"):
        return _lift(request)
    return None


def clear_skip_flag(request: Request) -> Restore | None:
    if not request.skip_reading_prefix_cache:
        return None

    def restore() -> None:
        request.skip_reading_prefix_cache = True

    request.skip_reading_prefix_cache = False
    return restore


def clear_hit_limit(request: Request) -> Restore | None:
    if (limit := request.prefix_cache_hit_limit) is None:
        return None

    def restore() -> None:
        request.prefix_cache_hit_limit = limit

    request.prefix_cache_hit_limit = None
    return restore


_lift = variant("vllm", clear_skip_flag, clear_hit_limit)
