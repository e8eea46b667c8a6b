"""Stops a launch that names our backend, if SGLang would never build it or never call it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.call_stack import enclosing
from ucm_adapt.compat.switch import is_on
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.sglang.runtime.launch import features, resolved

if TYPE_CHECKING:
    from sglang.srt.managers.scheduler import Scheduler

_OURS = "ucm-adapt's --hicache-storage-backend"
_REMOVE_EITHER = "remove that or --hicache-storage-backend"
_CPP_TREE = "SGLANG_EXPERIMENTAL_CPP_RADIX_TREE"


def require_by_flags() -> None:
    """Before the weights load. SGLang refuses a few of these itself, on some releases."""
    flags, has = resolved(), features()
    others = {
        "--enable-lmcache": has.lmcache,
        "--enable-flexkv": has.flexkv,
        "--radix-cache-backend flexkv": has.tree == "flexkv",
    }
    for flag, is_set in others.items():
        if is_set:
            raise _no_effect(f"{flag} puts another cache in its place; {_REMOVE_EITHER}")
    if not (flags.has_hicache or flags.offloads_decoded_pages):
        if has.diffusion:
            raise _no_effect(f"SGLang turns HiCache off for --dllm-algorithm; {_REMOVE_EITHER}")
        raise _no_effect("it needs --enable-hierarchical-cache")
    if has.no_radix_cache and flags.has_hicache:
        raise _without_radix_cache()


def require_enabled_tree() -> None:
    """As the backend is built. SGLang can give HiCache to a tree that keeps nothing."""
    from sglang.srt.mem_cache.base_prefix_cache import BasePrefixCache

    tree = enclosing(BasePrefixCache)
    # An older release's plain tree builds its backend before it has this attribute.
    if getattr(tree, "disable", False) or features().no_radix_cache:
        raise _without_radix_cache()


def absence(scheduler: Scheduler) -> UnsupportedError:
    """For a scheduler that has its tree, and has not built the backend that the launch names."""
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
    has = features()
    cause = "by --disable-radix-cache, or for this model or --model-impl"
    if has.multi_item_scoring:
        cause = "by --enable-mis"
    elif has.deterministic:
        cause = "by --enable-deterministic-inference with this --attention-backend"
    return _no_effect(f"it needs SGLang's radix cache, which has been turned off {cause}")


def _no_effect(reason: str) -> UnsupportedError:
    return UnsupportedError(f"{_OURS} has no effect: {reason}")
