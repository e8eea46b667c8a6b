"""What a patch is: a small wrapper around one engine function."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ucm_adapt.errors import CompatibilityError

_Result_co = TypeVar("_Result_co", covariant=True)


class Call(Protocol[_Result_co]):
    """The engine's own function, with the caller's arguments. Keywords replace some of them."""

    def __call__(self, **changes: Any) -> _Result_co: ...


@dataclass(frozen=True)
class Patch:
    module: str
    attribute: str  # dotted, as in `Class.method`
    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def target(self) -> str:
        return f"{self.module}:{self.attribute}"

    def wrapper_for(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A wrapt wrapper that calls the patch, once the arguments that it names are verified.

        `original` is the plain function, which still lists `self` or `cls`.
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

            # Some targets run in every layer of every step, and binding is most of a call's cost.
            if receiver and wants_only_self:
                return self.function(call, self=instance)
            given = bind().arguments if wanted else {}
            return self.function(call, **{name: given[name] for name in wanted})

        return wrapper


def patch(target: str) -> Callable[[Callable[..., Any]], Patch]:
    """Declare a wrapper for `"package.module:Class.method"`.

    It takes a `Call`, then only those of the target's arguments that it uses, by their names.
    """
    module, _, attribute = target.partition(":")
    if not module or not attribute:
        raise ValueError(f'expected a target such as "package.module:Class.method", not {target!r}')
    return lambda function: Patch(module, attribute, function)
