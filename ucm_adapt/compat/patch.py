"""Defines a patch, which is a small wrapper around one function of an engine."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ucm_adapt.errors import CompatibilityError

_Result_co = TypeVar("_Result_co", covariant=True)


class Call(Protocol[_Result_co]):
    """The engine's own function, already bound to the arguments that its caller passed.

    `wrapped()` makes the original call. `wrapped(size=4)` makes it with another value for `size`.
    """

    def __call__(self, **changes: Any) -> _Result_co: ...


@dataclass(frozen=True)
class Patch:
    """A wrapper `function`, and the engine function that it wraps. `@patch` creates it."""

    module: str
    attribute: str  # The path within the module, such as `Class.method`.
    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def target(self) -> str:
        return f"{self.module}:{self.attribute}"

    def wrapper_for(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a wrapt wrapper that calls the patch with the arguments that the patch names.

        It raises if `original` lacks one of those arguments, so a mismatch shows when the patch is
        applied and not during a request. `original` is the plain function, whose signature still
        has `self` or `cls`.
        """
        signature = inspect.signature(original)
        _, *wanted = inspect.signature(self.function).parameters
        if missing := [name for name in wanted if name not in signature.parameters]:
            raise CompatibilityError(
                f"patch {self.name} needs the argument {missing[0]!r}, "
                f"but {self.target} takes ({', '.join(signature.parameters)})"
            )
        wants_only_self = wanted == ["self"]

        def wrapper(
            wrapped: Callable[..., Any], instance: object, args: Any, kwargs: dict[str, Any]
        ) -> Any:
            receiver = () if instance is None else (instance,)

            def bind() -> inspect.BoundArguments:
                bound = signature.bind(*receiver, *args, **kwargs)
                bound.apply_defaults()
                return bound

            def call(**changes: Any) -> Any:
                if not changes:
                    return wrapped(*args, **kwargs)
                if unknown := changes.keys() - signature.parameters.keys():
                    raise TypeError(f"{self.target} has no argument {min(unknown)!r}")
                bound = bind()
                bound.arguments.update(changes)
                return wrapped(*bound.args[len(receiver) :], **bound.kwargs)

            # Some targets run in every layer of every step. Binding the arguments is most of a
            # wrapper's cost, so it is skipped if the patch needs none of them, or only `self`.
            if receiver and wants_only_self:
                return self.function(call, self=instance)
            given = bind().arguments if wanted else {}
            return self.function(call, **{name: given[name] for name in wanted})

        return wrapper


def patch(target: str) -> Callable[[Callable[..., Any]], Patch]:
    """Declares the decorated function as a wrapper for `"package.module:Class.method"`.

    The function's first parameter is a `Call`. Its others are those of the target's parameters that
    it needs, under the same names and in any order.
    """
    module, _, attribute = target.partition(":")
    if not module or not attribute:
        raise ValueError(f'expected a target such as "package.module:Class.method", not {target!r}')
    return lambda function: Patch(module, attribute, function)
