"""Where the threads and buffers of every store in this process go."""

from __future__ import annotations

from collections.abc import Collection

from ucm_adapt.store import _native


def place_threads(cpus: Collection[int]) -> None:
    """Confine store threads, running and later ones. With no CPUs, later ones are left alone."""
    try:
        _native.place_threads(list(cpus))
    except RuntimeError as error:
        raise OSError(str(error)) from None


def place_buffers(node: int | None) -> None:
    """Prefer a NUMA node for the buffers that stores set up from now on."""
    try:
        _native.place_buffers(node)
    except RuntimeError as error:
        raise OSError(str(error)) from None
