"""Leaves out or changes the steps of an engine's start that need weights, GPUs or other ranks.

These are not the product's patches, which the static check holds against each release. If one of
them no longer fits, the simulated start fails, and the doctor says that it could not decide.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


class _Reached(BaseException):
    """Carries a result up the stack, past the engine's handlers of errors."""


class _Failed(BaseException):
    """Carries an error in the same way."""


def run_until(target: str, start: Callable[[], object], read: Callable[..., Any]) -> Any:
    """Runs `start` until it calls `target`, and returns what the wrapper `read` makes of that."""

    is_waiting = True

    def stop(original: Callable[..., Any], *args: object, **kwargs: object) -> object:
        nonlocal is_waiting
        if not is_waiting:
            return original(*args, **kwargs)
        is_waiting = False
        raise _Reached(read(original, *args, **kwargs))

    wrap(target, stop)
    try:
        start()
    except _Reached as reached:
        return reached.args[0]
    except _Failed as failed:
        raise failed.args[0] from None
    raise RuntimeError(f"the start ended without a call of {target}")


def throw_past_handlers(target: str) -> None:
    """Has an error in `target` reach `run_until`, whatever its callers do about errors."""

    def call(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        try:
            return original(*args, **kwargs)
        except Exception as error:  # noqa: BLE001
            raise _Failed(error) from None

    wrap(target, call)


def leave_out(*targets: str) -> None:
    """Makes each function, named as for `wrap`, do nothing."""
    for target in targets:
        wrap(target, lambda *args, **kwargs: None)


def answer(target: str, result: object) -> None:
    """Makes a function, named as for `wrap`, return `result`."""
    wrap(target, lambda *args, **kwargs: result)


def override(target: str, **arguments: object) -> None:
    """Has a function, named as for `wrap`, called with `arguments` in place of the caller's."""

    def call(original: Callable[..., object], *args: object, **kwargs: object) -> object:
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.arguments.update(
            {name: arguments[name] for name in arguments.keys() & bound.arguments}
        )
        return original(*bound.args, **bound.kwargs)

    wrap(target, call)


def wrap(target: str, wrapper: Callable[..., Any]) -> None:
    """Routes the calls of `module:Class.function` to `wrapper`, once its module is imported.

    The wrapper gets the original function and then the call's arguments. A target that this release
    lacks is a step that its start does not take, and is passed over.
    """
    module_name, _, path = target.partition(":")
    class_name, _, name = path.rpartition(".")

    def apply(module: ModuleType) -> None:
        owner = getattr(module, class_name, None) if class_name else module
        if (original := getattr(owner, name, None)) is not None:

            @functools.wraps(original)
            def wrapped(*args: object, **kwargs: object) -> object:
                return wrapper(original, *args, **kwargs)

            setattr(owner, name, wrapped)

    wrapt.register_post_import_hook(apply, module_name)
