"""Finds the engine object that is calling us.

No engine passes a connector its model, and vLLM does not pass a child of `MultiConnector` the
scheduler's own configuration. Reading them off the stack lets us work with nothing patched.
"""

from __future__ import annotations

import inspect
from typing import TypeVar

_Caller = TypeVar("_Caller")


def enclosing(kind: type[_Caller], name: str = "self") -> _Caller | None:
    """The `self` of the nearest running method of `kind`, or a variable of another name."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get(name), kind):
            return caller
        frame = frame.f_back
    return None
