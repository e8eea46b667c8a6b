"""The special methods that syntax calls, and whether a value has them.

A loop or a subscript names no attribute, but it still needs `__iter__` or `__getitem__`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import libcst as cst

from ucm_adapt.check.resolve.names.constructors import is_ordered, named_tuple_fields
from ucm_adapt.check.resolve.names.program import External, Program
from ucm_adapt.check.resolve.types.values import (
    NONE,
    NUMBER,
    CollectionValue,
    Instance,
    MappingValue,
    TupleValue,
    Value,
    is_scalar,
    origin_of,
    union_items,
)


@dataclass(frozen=True)
class Operation:
    """Something that syntax or a built-in function does to a value."""

    verb: str  # This completes the sentence "it is …" in a finding.
    methods: tuple[str, ...]  # Any one of these methods is enough.
    key: str | int | bytes | None = None  # This is the subscript, if it is a constant.
    names: int | None = None  # This counts the targets of an unpacking, except a starred one.
    starred: bool = False
    # Built-in types are exempt, because their operators depend on the other operand.
    only_for_instances: bool = False


ITERATION = Operation("iterated over", ("__iter__", "__getitem__"))
ASYNC_ITERATION = Operation("iterated over with `async for`", ("__aiter__",))
MEMBERSHIP = Operation("searched with `in`", ("__contains__", *ITERATION.methods))
CONTEXT = Operation("entered with `with`", ("__enter__",))
ASYNC_CONTEXT = Operation("entered with `async with`", ("__aenter__",))
AWAITING = Operation("awaited", ("__await__",))
CALL = Operation("called", ("__call__",))
KEYWORDS = Operation("unpacked with `**`", ("keys",))
ITEM_READ = Operation("subscripted", ("__getitem__",))
ITEM_WRITE = Operation("assigned an item", ("__setitem__",))
ITEM_DELETION = Operation("asked to delete an item", ("__delitem__",))

_ARITHMETIC: dict[type[cst.CSTNode], str] = {
    cst.Add: "add", cst.Subtract: "sub", cst.Multiply: "mul", cst.Divide: "truediv",
    cst.FloorDivide: "floordiv", cst.Modulo: "mod", cst.Power: "pow", cst.MatrixMultiply: "matmul",
    cst.BitAnd: "and", cst.BitOr: "or", cst.BitXor: "xor", cst.LeftShift: "lshift",
    cst.RightShift: "rshift",
}  # fmt: skip
_IN_PLACE = {getattr(cst, f"{kind.__name__}Assign"): name for kind, name in _ARITHMETIC.items()}
_ORDERING = (cst.LessThan, cst.LessThanEqual, cst.GreaterThan, cst.GreaterThanEqual)
# Any one of these is enough, because `functools.total_ordering` derives the others.
_ORDER = ("__lt__", "__le__", "__gt__", "__ge__")
_UNARY = {cst.Minus: "__neg__", cst.Plus: "__pos__", cst.BitInvert: "__invert__"}

_ITERATE_FIRST = {"all", "any", "enumerate", "frozenset", "list", "set", "sorted", "sum", "tuple"}
_ITERATE_FIRST |= {"collections.deque", "itertools.chain.from_iterable", "itertools.islice"}
_ITERATE_EACH = {"zip", "itertools.chain", "itertools.product", "itertools.zip_longest"}
_NEEDED_OF_FIRST = {
    "len": ("__len__",),
    "next": ("__next__",),
    "reversed": ("__reversed__", "__getitem__"),
    "dict": ("keys", *ITERATION.methods),
}
_NUMERIC = {
    "abs": ("__abs__",),
    "float": ("__float__", "__index__"),
    "int": ("__int__", "__index__", "__trunc__"),
    "range": ("__index__",),
    "round": ("__round__",),
}


def unpacking(targets: Sequence[cst.BaseElement]) -> Operation:
    """Return the operation for an assignment to `targets`, such as `a, *b = value`."""
    names = sum(isinstance(target, cst.Element) for target in targets)
    return Operation("unpacked", ITERATION.methods, names=names, starred=names < len(targets))


def by_function(name: str, arguments: Sequence[Value]) -> list[tuple[Value, Operation]]:
    """Return the operations that a standard function applies to its positional arguments."""
    name = name.removeprefix("builtins.")
    if name in _NEEDED_OF_FIRST or name in _NUMERIC:
        methods = _NEEDED_OF_FIRST.get(name) or _NUMERIC[name]
        needed = Operation(f"passed to `{name}`", methods, only_for_instances=name in _NUMERIC)
        return [(argument, needed) for argument in arguments[:1]]
    if name in _ITERATE_FIRST or (name in ("iter", "min", "max") and len(arguments) == 1):
        arguments = arguments[:1]
    elif name in ("map", "filter"):
        arguments = arguments[1:]
    elif name not in _ITERATE_EACH:
        return []
    return [(argument, ITERATION) for argument in arguments]


def by_operator(
    operator: cst.CSTNode, left: Value, right: Value = None
) -> list[tuple[Value, Operation]]:
    """Return the operations that an operator requires of its operands.

    An operand needs its own method only if the other operand cannot supply the reflected one. So `a
    + 1` requires `a.__add__`, whereas `a + unknown` requires nothing.
    """
    kind = type(operator)
    if kind in (cst.In, cst.NotIn):
        return [(right, MEMBERSHIP)]
    if kind in _UNARY:
        return [(left, Operation("an operand", (_UNARY[kind],), only_for_instances=True))]
    own: tuple[str, ...]
    reflected: tuple[str, ...]
    if kind in _ORDERING:
        own = reflected = _ORDER
    elif name := _ARITHMETIC.get(kind) or _IN_PLACE.get(kind):
        own, reflected = (f"__{name}__", f"__i{name}__"), (f"__r{name}__", "__index__")
        if kind is cst.AddAssign:  # `+=` extends a list from any iterable.
            reflected += ITERATION.methods
    else:
        return []
    verb = "compared by order" if kind in _ORDERING else "an operand"
    needed = []
    if all(map(_is_built_in, union_items(right))) or (left == right and own is reflected):
        needed.append((left, Operation(verb, own, only_for_instances=True)))
    elif left == right:
        needed.append((left, Operation(verb, own + reflected, only_for_instances=True)))
    if all(map(_is_built_in, union_items(left))) and kind not in (cst.Modulo, cst.ModuloAssign):
        needed.append((right, Operation(verb, reflected, only_for_instances=True)))
    return needed


def why_unsupported(program: Program, value: Value, operation: Operation) -> tuple[str, str] | None:
    """Return the engine symbol to blame and the reason, if `value` rejects the operation."""
    if isinstance(value, Instance):
        return _why_class_lacks(program, value, operation)
    origin, kinds = origin_of(value), _built_in_types(value)
    if not origin or not kinds or operation.only_for_instances:
        return None
    if not any(hasattr(kind, method) for kind in kinds for method in operation.methods):
        return origin, f"it is {operation.verb}, but is annotated as {_describe(value, kinds)}"
    if isinstance(operation.key, str) and not isinstance(value, MappingValue):
        return origin, f"it is subscripted by name, but is annotated as {_describe(value, kinds)}"
    # A tuple of one is not checked, because many write `tuple[X]` for a tuple of any length.
    length = len(value.items) if isinstance(value, TupleValue) else 1
    reason = _length_mismatch(length, operation) if length > 1 else None
    return (origin, reason) if reason else None


def _why_class_lacks(
    program: Program, value: Instance, operation: Operation
) -> tuple[str, str] | None:
    cls, base = value.cls, program.engine_base(value.cls)
    if base is None or value.via_super:
        return None
    if fields := named_tuple_fields(program, cls):
        if reason := _length_mismatch(len(fields), operation):
            return base.symbol, reason
        if isinstance(operation.key, str) and not cls.lookup("__getitem__"):
            return base.symbol, "it is subscripted by name, but is a named tuple"
    if operation.methods == _ORDER and is_ordered(program, cls):
        return None
    if operation is KEYWORDS and program.defines(cls, "__getattr__") is not False:
        return None
    if all(program.defines(cls, method) is False for method in operation.methods):
        method = operation.methods[0]
        return base.symbol_of(method), f"it is {operation.verb}, but {cls.name} has no {method}"
    return None


def _length_mismatch(length: int, operation: Operation) -> str | None:
    """Say why a tuple of `length` items does not fit an unpacking or a constant index."""
    names, key = operation.names, operation.key
    if names is not None and (length < names or (length > names and not operation.starred)):
        return f"it is unpacked into {names} names, but is a tuple of {length}"
    if isinstance(key, int) and not -length <= key < length:
        return f"its item {key} is read, but it is a tuple of {length}"
    return None


def _is_built_in(value: Value) -> bool:
    """Return whether the value is surely a built-in. An inferred SCALAR may be a tensor."""
    return isinstance(value, (CollectionValue, MappingValue, TupleValue)) or value == NUMBER


def _built_in_types(value: Value) -> tuple[type, ...]:
    """Return the built-in types that the value may have, or none if they are not known."""
    if isinstance(value, CollectionValue):
        return value.kinds
    if isinstance(value, External) and value == NONE:
        return (type(None),)
    if is_scalar(value):
        return (int, float) if value == NUMBER else (int, float, str, bytes)
    if isinstance(value, MappingValue):
        return (dict,)
    return (tuple,) if isinstance(value, TupleValue) else ()


def _describe(value: Value, kinds: tuple[type, ...]) -> str:
    if is_scalar(value):
        return "a number" if value == NUMBER else "a string or number"
    return "None" if value == NONE else f"`{kinds[0].__name__}`"
