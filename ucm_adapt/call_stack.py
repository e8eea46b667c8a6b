"""Finds the engine object that is calling us.

No engine passes a connector its model, and vLLM does not pass a child of `MultiConnector` the
scheduler's own configuration. Reading such objects off the call stack lets the adapters work in a
server that has no patches.
"""

from __future__ import annotations

import inspect
from typing import TypeVar

_Caller = TypeVar("_Caller")


def enclosing(kind: type[_Caller], name: str | None = "self") -> _Caller | None:
    """Returns the instance of `kind` that the nearest running function holds in variable `name`.

    By default, that is the object whose method is running. With `name=None`, any argument or local
    variable of that type counts.
    """
    frame = inspect.currentframe()
    while frame is not None:
        variables = frame.f_locals
        for value in variables.values() if name is None else [variables.get(name)]:
            if isinstance(value, kind):
                return value
        frame = frame.f_back
    return None
