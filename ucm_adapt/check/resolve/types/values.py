"""The check's type system: what is known about the value of an expression.

A `Value` is a module, class or function, an External, or one of the classes below. Python's `None`
means that nothing is known, whereas the constant NONE means that the value is `None`. A container's
`origin` is explained at `mark_origin`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ucm_adapt.check.resolve.names.definitions import Class, Function, Module
from ucm_adapt.check.resolve.names.program import External


@dataclass(frozen=True)
class ParameterPath:
    """A parameter, and the steps from its value to a part of it, such as a list's element."""

    function: Function
    name: str
    steps: tuple[Callable[[Value], Value], ...] = ()


@dataclass(frozen=True)
class Instance:
    """An instance of a class. With `via_super`, it is the result of `super()` in that class."""

    cls: Class
    via_super: bool = False
    # This is set if the only evidence of the class is the annotation of a plugin's parameter.
    parameter: ParameterPath | None = field(default=None, compare=False)


@dataclass(frozen=True)
class BoundMethod:
    """A method that is bound to its `self` or `cls`."""

    function: Function
    receiver: Class
    is_exact: bool = False  # The method comes from `super()`, so no override can replace it.


@dataclass(frozen=True)
class Wrapped:
    """The first parameter of a patch, which calls the target with the original arguments."""

    target: Function


@dataclass(frozen=True)
class CollectionValue:
    """A list, a set, an iterator or a tuple of any length."""

    element: Value
    origin: str | None = field(default=None, compare=False)
    kinds: tuple[type, ...] = ()  # The annotation allows these types, such as `list`.


@dataclass(frozen=True)
class MappingValue:
    """A dict or another mapping."""

    key: Value
    value: Value
    origin: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class TupleValue:
    """A tuple of a fixed length, with a value for each position."""

    items: tuple[Value, ...]
    origin: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Untyped:
    """A value from the engine whose type the source does not give. `origin` is its symbol."""

    origin: str


@dataclass(frozen=True)
class Deferred:
    """A coroutine or a context manager, from which `await` or `with` gets `result`."""

    result: Value


@dataclass(frozen=True)
class StaticCondition:
    """The result of a plugin's version test or feature test, which the release decides.

    `holds` is None if the check cannot work out the result. Use the constants ALWAYS_TRUE,
    ALWAYS_FALSE and TRUTH_UNKNOWN.
    """

    holds: bool | None


@dataclass(frozen=True)
class UnionValue:
    """One of several values. Build it with `union`, and read it with `union_items`."""

    items: tuple[Value, ...]


Value = (
    Module | Class | Function | External | Instance | BoundMethod | Wrapped
    | CollectionValue | MappingValue | TupleValue | Untyped | Deferred
    | StaticCondition | UnionValue | None
)  # fmt: skip

NONE = External("builtins.None")
TRUE = External("builtins.True")
FALSE = External("builtins.False")
SCALAR = External("<scalar>")  # This is a string, a number, or another value that cannot be called.
NUMBER = External("<number>")
CALLABLE = External("typing.Callable")
# This is any object that is not the engine's, such as a tensor.
OBJECT = External("builtins.object")

ALWAYS_TRUE = StaticCondition(True)
ALWAYS_FALSE = StaticCondition(False)
TRUTH_UNKNOWN = StaticCondition(None)

_MAX_PARTS = 64


def union_items(value: Value) -> tuple[Value, ...]:
    """Return the members of a union, or else the value alone."""
    return value.items if isinstance(value, UnionValue) else (value,)


def union(values: Iterable[Value]) -> Value:
    """Return the simplest value that stands for any of `values`.

    NONE is dropped, because whether a value may be `None` has no bearing on compatibility.
    ALWAYS_FALSE, which may stand for an empty container, is dropped too if any value is not a truth
    value.
    """
    found = dict.fromkeys(option for value in values for option in union_items(value))
    if len(found) > 1:
        found.pop(NONE, None)
    if ALWAYS_FALSE in found and not all(map(_is_truth_value, found)):
        del found[ALWAYS_FALSE]
    return UnionValue(tuple(found)) if len(found) > 1 else next(iter(found), None)


def _is_truth_value(value: Value) -> bool:
    return isinstance(value, StaticCondition) or value in (TRUE, FALSE)


def is_scalar(value: Value) -> bool:
    return value in (SCALAR, NUMBER)


def limit_size(value: Value) -> Value:
    """Return the value, or None if it has too many parts. Each `a = (a, a)` doubles them."""
    parts = [value]
    for part in parts:
        match part:
            case CollectionValue(inner) | Deferred(inner):
                parts.append(inner)
            case MappingValue(key, stored):
                parts += (key, stored)
            case TupleValue(items) | UnionValue(items):
                parts += items
        if len(parts) > _MAX_PARTS:
            return None
    return value


def unwrap_deferred(value: Value) -> Value:
    """Return what `await` or `with` gets from the value."""
    return union(o.result if isinstance(o, Deferred) else o for o in union_items(value))


def mark_origin(value: Value, origin: str | None) -> Value:
    """Mark containers and scalars with the engine symbol whose annotation gives their type.

    The rules trust only a marked type, and name its origin in a finding. An inferred type stays
    unmarked, because it may be wrong: `a == b` is taken for a scalar, but may be a tensor. An
    `origin` of None removes the marks.
    """
    match value:
        case CollectionValue(item):
            return CollectionValue(mark_origin(item, origin), origin, value.kinds)
        case Deferred(result):
            return Deferred(mark_origin(result, origin))
        case MappingValue(key, stored):
            return MappingValue(mark_origin(key, origin), mark_origin(stored, origin), origin)
        case TupleValue(items):
            return TupleValue(tuple(mark_origin(item, origin) for item in items), origin)
        case UnionValue(choices):
            return UnionValue(tuple(mark_origin(choice, origin) for choice in choices))
    if isinstance(value, External) and is_scalar(value):
        return replace(value, origin=origin)
    return value


def mark_parameter(value: Value, path: ParameterPath) -> Value:
    """Mark the instances in a parameter's annotated value with the path that leads to each.

    `Suppressions.for_argument` follows the path to see what the plugin's calls really pass.
    """

    def part(step: Callable[[Value], Value]) -> Value:
        return mark_parameter(step(value), replace(path, steps=(*path.steps, step)))

    match value:
        case Instance():
            return replace(value, parameter=path)
        case CollectionValue():
            return replace(value, element=part(element))
        case MappingValue():
            return replace(value, key=part(element), value=part(item))
    return value


def origin_of(value: Value) -> str | None:
    return (
        value.origin
        if isinstance(value, (CollectionValue, MappingValue, TupleValue, External))
        else None
    )


def element(value: Value) -> Value:
    """Return the value that iterating over `value` gives."""
    match value:
        case CollectionValue(item) | MappingValue(item, _):
            return item
        case TupleValue(items):
            return union(items)
        case UnionValue(choices):
            return union(map(element, choices))
        case Untyped():
            return value
        case Deferred(result):
            return element(result)
    return OBJECT if isinstance(value, External) else None


def item(value: Value, index: int | None = None) -> Value:
    """Return the value that a subscript gives. `index` is the subscript if that is a constant."""
    match value:
        case MappingValue(_, stored):
            return stored
        case TupleValue(items) if index is not None and -len(items) <= index < len(items):
            return items[index]
        case UnionValue(choices):
            return union(item(choice, index) for choice in choices)
    return element(value)


def container_method(container: Value, name: str) -> Value:
    """Return the result of calling a method of a built-in container."""
    match container, name:
        case MappingValue(key, stored), "items":
            return CollectionValue(TupleValue((key, stored)))
        case MappingValue(key, stored), "popitem":
            return TupleValue((key, stored))
        case MappingValue(key, _), "keys":
            return CollectionValue(key)
        case MappingValue(_, stored), "values":
            return CollectionValue(stored)
        case _, "get" | "pop" | "popleft" | "setdefault":
            return item(container)
        case _, "copy" | "union" | "difference" | "intersection":
            return container
    return OBJECT


def builtin_result(name: str, arguments: list[Value]) -> Value:
    """Return the result of an external function, such as `sorted`, that passes its input on."""
    first = arguments[0] if arguments else OBJECT
    match name.removeprefix("builtins."):
        case "list" | "tuple" | "set" | "frozenset" | "sorted" | "reversed" | "iter":
            return CollectionValue(element(first))
        case "collections.deque" | "itertools.islice":
            return CollectionValue(element(first))
        case "itertools.chain":
            return CollectionValue(union(map(element, arguments)))
        case "itertools.chain.from_iterable":
            return CollectionValue(element(element(first)))
        case "filter" if len(arguments) == 2:
            return CollectionValue(element(arguments[1]))
        case "enumerate":
            return CollectionValue(TupleValue((OBJECT, element(first))))
        case "zip" | "itertools.product" | "itertools.zip_longest":
            return CollectionValue(TupleValue(tuple(map(element, arguments))))
        case "min" | "max" if len(arguments) > 1:
            return union(arguments)
        case "next" | "min" | "max":
            return element(first)
        case "dict" if isinstance(first, MappingValue):
            return first
        case "dict":
            return MappingValue(item(element(first), 0), item(element(first), 1))
        case "copy.copy" | "copy.deepcopy" | "dataclasses.replace" | "weakref.proxy":
            return first
        case "type" if isinstance(first, Instance):
            return first.cls
    return OBJECT
