"""Makes vLLM heed our answer of "ask again later" for a request that it will not let load.

Newer releases take any answer as a miss for a request whose load has failed, or that limits its
hits, as for prompt log-probabilities. We may be deferring it so that another can go first, without
which the engine hangs, or to keep it off unverified blocks. So that mark is lifted while we defer.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import variant

if TYPE_CHECKING:
    from vllm.v1.request import Request

Restore = Callable[[], None]

_lifted: weakref.WeakSet[Request] = weakref.WeakSet()


def heeds_every_deferral(request: Request, is_deferred: bool) -> None:
    pass


def flags_failed_loads(request: Request, is_deferred: bool) -> None:
    if is_deferred and request.has_failed_kv_load:
        _lifted.add(request)
        request.has_failed_kv_load = False
    elif not is_deferred and request in _lifted:
        _lifted.remove(request)
        request.has_failed_kv_load = True


# Call it with every answer that we give for a request.
note_answer = variant("vllm", heeds_every_deferral, flags_failed_loads)


def heeds_deferral_despite_skip_flag(request: Request) -> Restore | None:
    return None


def ignores_deferral_with_skip_flag(request: Request) -> Restore | None:
    if not request.skip_reading_prefix_cache:
        return None

    def restore() -> None:
        request.skip_reading_prefix_cache = True

    request.skip_reading_prefix_cache = False
    return restore


def ignores_deferral_with_hit_limit(request: Request) -> Restore | None:
    if (limit := request.prefix_cache_hit_limit) is None:
        return None

    def restore() -> None:
        request.prefix_cache_hit_limit = limit

    request.prefix_cache_hit_limit = None
    return restore


# Call it when we defer a request. The limit also bounds the engine's own hit, so it has to be
# restored before the engine looks at the request again, which is in the next step.
lift_hit_limit = variant(
    "vllm",
    heeds_deferral_despite_skip_flag,
    ignores_deferral_with_skip_flag,
    ignores_deferral_with_hit_limit,
)
