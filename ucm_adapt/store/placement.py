"""Binds the threads and buffers of every store in this process to CPUs and a NUMA node."""

from __future__ import annotations

from collections.abc import Collection

from ucm_adapt.store import _native


def place_threads(cpus: Collection[int]) -> None:
    """Confine the stores' threads to `cpus`: those that are running, and those that start later.

    If `cpus` is empty, threads that start later are not confined. Raises `OSError` if the kernel
    refuses.
    """
    try:
        _native.place_threads(list(cpus))
    except RuntimeError as error:
        raise OSError(str(error)) from None


def place_buffers(node: int | None) -> None:
    """Prefer a NUMA node for the buffers that stores allocate from now on. None prefers no node."""
    try:
        _native.place_buffers(node)
    except RuntimeError as error:
        raise OSError(str(error)) from None
