"""What is known about the value of an expression. `None` stands for nothing known."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ucm_adapt.check.definitions import Class, Function, Module
from ucm_adapt.check.program import Foreign


@dataclass(frozen=True)
class Instance:
    cls: Class
    via_super: bool = False


@dataclass(frozen=True)
class Method:
    """A function that has its `self` or `cls` already."""

    function: Function
    receiver: Class


@dataclass(frozen=True)
class Wrapped:
    """The first argument of a patch: its target, with the caller's arguments."""

    target: Function


@dataclass(frozen=True)
class Collection:
    element: Value
    origin: str | None = field(default=None, compare=False)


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
class Either:
    options: tuple[Value, ...]


Value = (
    Module | Class | Function | Foreign | Instance | Method | Wrapped
    | Collection | Table | Row | Untyped | Either | None
)  # fmt: skip

NONE = Foreign("builtins.None")
SCALAR = Foreign("builtins.int")  # or a string, or anything else that cannot be called
CALLABLE = Foreign("typing.Callable")
PLAIN = Foreign("builtins.object")  # anything that is not the engine's, such as a tensor


def options(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)


def either(values: Iterable[Value]) -> Value:
    """Any of the values. Whether it may also be `None` is no matter of compatibility."""
    found = dict.fromkeys(option for value in values for option in options(value))
    if len(found) > 1:
        found.pop(NONE, None)
    return Either(tuple(found)) if len(found) > 1 else next(iter(found), None)


def declared_by(value: Value, origin: str | None) -> Value:
    """Marks containers and scalars with the engine symbol whose annotation says what they are.

    What is merely inferred stays unmarked: `a == b` is taken for a scalar, and may be a tensor.
    """
    match value:
        case Collection(item):
            return Collection(declared_by(item, origin), origin)
        case Table(key, stored):
            return Table(declared_by(key, origin), declared_by(stored, origin), origin)
        case Row(items):
            return Row(tuple(declared_by(item, origin) for item in items), origin)
        case Either(choices):
            return Either(tuple(declared_by(choice, origin) for choice in choices))
    return replace(SCALAR, origin=origin) if value == SCALAR else value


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
    return PLAIN if isinstance(value, Foreign) else None


def item(value: Value, index: int | None = None) -> Value:
    """What a subscript gives, with its index if that is a constant."""
    match value:
        case Table(_, stored):
            return stored
        case Row(items) if index is not None and index < len(items):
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
