"""What is known about the value of an expression. `None` stands for nothing known."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ucm_adapt.check.resolve.names.definitions import Class, Function, Module
from ucm_adapt.check.resolve.names.program import Foreign


@dataclass(frozen=True)
class Claim:
    """A parameter, and the way from its value to a part of it, such as a mapping's keys."""

    function: Function
    name: str
    way: tuple[Callable[[Value], Value], ...] = ()


@dataclass(frozen=True)
class Instance:
    cls: Class
    via_super: bool = False
    # Set where the annotation of one of the plugin's parameters is all that says so.
    parameter: Claim | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Method:
    """A function that has its `self` or `cls` already."""

    function: Function
    receiver: Class
    is_exact: bool = False  # it comes through `super()`, so no subclass can override it


@dataclass(frozen=True)
class Wrapped:
    """The first argument of a patch: its target, with the caller's arguments."""

    target: Function


@dataclass(frozen=True)
class Collection:
    element: Value
    origin: str | None = field(default=None, compare=False)
    kinds: tuple[type, ...] = ()  # what its annotation allows


@dataclass(frozen=True)
class Table:
    key: Value
    value: Value
    origin: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Row:
    items: tuple[Value, ...]
    origin: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Untyped:
    """It comes from the engine, whose source does not say what it is."""

    origin: str


@dataclass(frozen=True)
class Deferred:
    """A coroutine or a context manager, of which `await` or `with` makes the result."""

    result: Value


@dataclass(frozen=True)
class Fact:
    """What a plugin's test of the release gives. None: we cannot tell for this release."""

    holds: bool | None


@dataclass(frozen=True)
class Either:
    options: tuple[Value, ...]


Value = (
    Module | Class | Function | Foreign | Instance | Method | Wrapped
    | Collection | Table | Row | Untyped | Deferred | Fact | Either | None
)  # fmt: skip

NONE = Foreign("builtins.None")
TRUE = Foreign("builtins.True")
FALSE = Foreign("builtins.False")
SCALAR = Foreign("<scalar>")  # a string, a number, or anything else that cannot be called
NUMBER = Foreign("<number>")
CALLABLE = Foreign("typing.Callable")
PLAIN = Foreign("builtins.object")  # anything that is not the engine's, such as a tensor

_MOST_PARTS = 64


def options(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)


def either(values: Iterable[Value]) -> Value:
    """Any of the values. Whether it may also be `None` is no matter of compatibility."""
    found = dict.fromkeys(option for value in values for option in options(value))
    if len(found) > 1:
        found.pop(NONE, None)
    if Fact(False) in found and not all(isinstance(o, Fact) or o in (TRUE, FALSE) for o in found):
        del found[Fact(False)]
    return Either(tuple(found)) if len(found) > 1 else next(iter(found), None)


def is_scalar(value: Value) -> bool:
    return value in (SCALAR, NUMBER)


def bounded(value: Value) -> Value:
    """The value, unless it is huge: each `a = (a, a)` doubles what is known of `a`."""
    parts = [value]
    for part in parts:
        match part:
            case Collection(inner) | Deferred(inner):
                parts.append(inner)
            case Table(key, stored):
                parts += (key, stored)
            case Row(items) | Either(items):
                parts += items
        if len(parts) > _MOST_PARTS:
            return None
    return value


def resolved(value: Value) -> Value:
    """What `await` or `with` makes of it."""
    return either(o.result if isinstance(o, Deferred) else o for o in options(value))


def declared_by(value: Value, origin: str | None) -> Value:
    """Marks containers and scalars with the engine symbol whose annotation says what they are.

    What is merely inferred stays unmarked: `a == b` is taken for a scalar, and may be a tensor.
    """
    match value:
        case Collection(item):
            return Collection(declared_by(item, origin), origin, value.kinds)
        case Deferred(result):
            return Deferred(declared_by(result, origin))
        case Table(key, stored):
            return Table(declared_by(key, origin), declared_by(stored, origin), origin)
        case Row(items):
            return Row(tuple(declared_by(item, origin) for item in items), origin)
        case Either(choices):
            return Either(tuple(declared_by(choice, origin) for choice in choices))
    return (
        replace(value, origin=origin) if isinstance(value, Foreign) and is_scalar(value) else value
    )


def claimed_by(value: Value, claim: Claim) -> Value:
    """Marks the objects in a parameter's value, so that its arguments can speak against it."""

    def part(step: Callable[[Value], Value]) -> Value:
        return claimed_by(step(value), replace(claim, way=(*claim.way, step)))

    match value:
        case Instance():
            return replace(value, parameter=claim)
        case Collection():
            return replace(value, element=part(element))
        case Table():
            return replace(value, key=part(element), value=part(item))
    return value


def origin_of(value: Value) -> str | None:
    return value.origin if isinstance(value, (Collection, Table, Row, Foreign)) else None


def element(value: Value) -> Value:
    """What iterating over it gives."""
    match value:
        case Collection(item) | Table(item, _):
            return item
        case Row(items):
            return either(items)
        case Either(choices):
            return either(map(element, choices))
        case Untyped():
            return value
        case Deferred(result):
            return element(result)
    return PLAIN if isinstance(value, Foreign) else None


def item(value: Value, index: int | None = None) -> Value:
    """What a subscript gives, with its index if that is a constant."""
    match value:
        case Table(_, stored):
            return stored
        case Row(items) if index is not None and -len(items) <= index < len(items):
            return items[index]
        case Either(choices):
            return either(item(choice, index) for choice in choices)
    return element(value)


def container_method(container: Value, name: str) -> Value:
    """What a method of a built-in container returns."""
    match container, name:
        case Table(key, stored), "items":
            return Collection(Row((key, stored)))
        case Table(key, stored), "popitem":
            return Row((key, stored))
        case Table(key, _), "keys":
            return Collection(key)
        case Table(_, stored), "values":
            return Collection(stored)
        case _, "get" | "pop" | "popleft" | "setdefault":
            return item(container)
        case _, "copy" | "union" | "difference" | "intersection":
            return container
    return PLAIN


def builtin_result(name: str, arguments: list[Value]) -> Value:
    """What a function from elsewhere returns, where that is made of its arguments."""
    first = arguments[0] if arguments else PLAIN
    match name.removeprefix("builtins."):
        case "list" | "tuple" | "set" | "frozenset" | "sorted" | "reversed" | "iter":
            return Collection(element(first))
        case "collections.deque" | "itertools.islice":
            return Collection(element(first))
        case "itertools.chain":
            return Collection(either(map(element, arguments)))
        case "itertools.chain.from_iterable":
            return Collection(element(element(first)))
        case "filter" if len(arguments) == 2:
            return Collection(element(arguments[1]))
        case "enumerate":
            return Collection(Row((PLAIN, element(first))))
        case "zip" | "itertools.product" | "itertools.zip_longest":
            return Collection(Row(tuple(map(element, arguments))))
        case "min" | "max" if len(arguments) > 1:
            return either(arguments)
        case "next" | "min" | "max":
            return element(first)
        case "dict" if isinstance(first, Table):
            return first
        case "dict":
            return Table(item(element(first), 0), item(element(first), 1))
        case "copy.copy" | "copy.deepcopy" | "dataclasses.replace" | "weakref.proxy":
            return first
        case "type" if isinstance(first, Instance):
            return first.cls
    return PLAIN
