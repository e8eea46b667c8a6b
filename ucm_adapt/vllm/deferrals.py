"""Makes vLLM heed our answer of "ask again later" for a request whose load has failed.

Newer releases flag such a request, and then take any answer for it as a miss. We may be deferring
it so that another can go first, without which the engine hangs, or to keep it off unverified
blocks. So the flag is lifted for as long as we defer.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import variant

if TYPE_CHECKING:
    from vllm.v1.request import Request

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
