"""Finds the HiCache operation on whose behalf SGLang is calling the backend."""

from __future__ import annotations

from sglang.srt.managers.cache_controller import StorageOperation

from ucm_adapt.call_stack import enclosing


def current_operation() -> StorageOperation | None:
    """Returns the lookup, prefetch or backup that this storage thread is working on.

    SGLang passes a backend only the operation's page hashes and host indices. A patch cannot supply
    the rest, because a server without the patches needs the operation too. So the operation is
    found on the call stack, by its type: SGLang is free to rename the variable that holds it.
    """
    return enclosing(StorageOperation, name=None)
