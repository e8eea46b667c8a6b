"""Refuses a launch that names our backend if SGLang would never build it, or never call it.

Such a server would otherwise start normally and store nothing, without any sign of that.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.call_stack import enclosing
from ucm_adapt.compat.switch import is_on
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.sglang.runtime.launch import features, resolved
from ucm_adapt.sglang.startup.decode_support import OFFLOAD, RADIX_CACHE

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

_OUR_FLAG = "ucm-adapt's --hicache-storage-backend"
_REMOVE_EITHER = "remove that or --hicache-storage-backend"
_CPP_TREE = "SGLANG_EXPERIMENTAL_CPP_RADIX_TREE"


def require_hicache_flags(*, is_decode: bool = False) -> None:
    """Refuses, before the weights load, flags that turn HiCache off or replace it.

    Some releases refuse a few of these themselves.
    """
    flags, enabled = resolved(), features()
    other_caches = {
        "--enable-lmcache": enabled.lmcache,
        "--enable-flexkv": enabled.flexkv,
        "--radix-cache-backend flexkv": enabled.tree == "flexkv",
    }
    for flag, is_set in other_caches.items():
        if is_set:
            raise _no_effect(f"{flag} puts another cache in its place; {_REMOVE_EITHER}")
    if not (flags.has_hicache or flags.offloads_decoded_pages):
        if is_decode and enabled.no_radix_cache:
            raise _no_effect(f"a decode server needs {OFFLOAD} or {RADIX_CACHE}")
        if enabled.diffusion:
            raise _no_effect(f"SGLang turns HiCache off for --dllm-algorithm; {_REMOVE_EITHER}")
        raise _no_effect("it needs --enable-hierarchical-cache")
    if enabled.no_radix_cache and flags.has_hicache:
        raise _without_radix_cache()


def require_enabled_tree() -> None:
    """Refuses, as the backend is built, a radix tree that has HiCache but keeps nothing."""
    from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache
    from sglang.srt.mem_cache.cache_init_params import CacheInitParams

    # At start-up, read `disable` from the tree's parameters, because an older `HiRadixCache` builds
    # its backend before it sets its own `disable`. A running server has only the tree.
    params: CacheInitParams | None = enclosing(CacheInitParams, name=None)
    tree: BasePrefixCache | None = enclosing(BasePrefixCache)
    is_disabled = params.disable if params is not None else tree is not None and tree.disable
    if is_disabled or features().no_radix_cache:
        raise _without_radix_cache()


def not_built_error(scheduler: Scheduler) -> UnsupportedError:
    """Returns the error for a scheduler that has built its radix tree without our backend."""
    if scheduler.disable_radix_cache:
        return _without_radix_cache()
    cause = "for this model; remove --hicache-storage-backend"
    if tree := features().tree:
        cause = f"because of --radix-cache-backend {tree}; {_REMOVE_EITHER}"
    elif is_on(_CPP_TREE):
        cause = f"because of {_CPP_TREE}; {_REMOVE_EITHER}"
    kind = type(scheduler.tree_cache).__name__
    return _no_effect(f"SGLang has built a {kind} without it, {cause}")


def _without_radix_cache() -> UnsupportedError:
    enabled = features()
    cause = "by --disable-radix-cache, or for this model or --model-impl"
    if enabled.multi_item_scoring:
        cause = "by --enable-mis"
    elif enabled.deterministic:
        cause = "by --enable-deterministic-inference with this --attention-backend"
    return _no_effect(f"it needs SGLang's radix cache, which has been turned off {cause}")


def _no_effect(reason: str) -> UnsupportedError:
    return UnsupportedError(f"{_OUR_FLAG} has no effect: {reason}")
