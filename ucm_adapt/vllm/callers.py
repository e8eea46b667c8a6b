"""Finds the engine object that is calling us.

The connector needs two things that vLLM does not pass it: the worker's model, and the scheduler's
own configuration when we are a child of `MultiConnector`. Reading them off the stack, once at
start-up, lets `kv_connector_module_path` work with nothing patched.
"""

from __future__ import annotations

import inspect
from typing import TypeVar

_Caller = TypeVar("_Caller")


def enclosing(kind: type[_Caller]) -> _Caller | None:
    """The `self` of the nearest running method of `kind`."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), kind):
            return caller
        frame = frame.f_back
    return None
