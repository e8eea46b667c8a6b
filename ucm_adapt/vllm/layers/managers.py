"""Reads a layer's kind from the class of the manager that vLLM gives its cache group."""

from __future__ import annotations

from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)

from ucm_adapt.compat.matrix import flag
from ucm_adapt.vllm.layers.record import Kind
from ucm_adapt.vllm.startup.support import refusal, require_patches


def kind_of(manager: type, where: str) -> Kind:
    """Returns the kind, or refuses an unknown manager. `where` names the layer or the group.

    The class has to match exactly, because a subclass changes which blocks a hit needs.
    """
    if flag("vllm", "has_dflash_window_manager"):
        from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager

        if manager is DFlashSlidingWindowManager:  # A patch puts a plain window in its place.
            require_patches(f"a draft with sliding-window layers ({where})")
    if (kind := _known_managers().get(manager)) is None:
        raise refusal(f"a model with a cache group under {manager.__name__} ({where})")
    return kind


def _known_managers() -> dict[type, Kind]:
    kinds: dict[type, Kind] = {
        FullAttentionManager: Kind.FULL_ATTENTION,
        SlidingWindowManager: Kind.SLIDING_WINDOW,
        ChunkedLocalAttentionManager: Kind.CHUNKED_LOCAL,
        MambaManager: Kind.RECURRENT,
    }
    if flag("vllm", "has_rings"):
        from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager

        # A hit needs nothing of a ring, whichever subclass manages it.
        rings = [CircularBufferManager, *CircularBufferManager.__subclasses__()]
        kinds |= dict.fromkeys(rings, Kind.RING)
    return kinds
