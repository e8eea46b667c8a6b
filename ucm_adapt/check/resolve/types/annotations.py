"""Turns a type annotation into the value that it describes."""

from __future__ import annotations

import collections
import types
from collections.abc import Iterator

import libcst as cst

from ucm_adapt.check import limits
from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.resolve.names.definitions import Class, Scope, Variable
from ucm_adapt.check.resolve.names.program import External, Program
from ucm_adapt.check.resolve.types.values import (
    CALLABLE,
    NONE,
    NUMBER,
    OBJECT,
    SCALAR,
    CollectionValue,
    Deferred,
    Instance,
    MappingValue,
    TupleValue,
    Value,
    limit_size,
    union,
    union_items,
)
from ucm_adapt.check.source.outline import PARSE_ERRORS, enforce_statement_limits

_NUMBERS = {"bool", "float", "int"}
_SCALARS = {"bytes", "literal", "str"}
_QUALIFIERS = {"annotated", "classvar", "final", "initvar", "notrequired", "required"}
_QUALIFIERS |= {"skipvalidation"}
_MAPPINGS = {"dict", "defaultdict", "ordereddict", "mapping", "mutablemapping", "mappingproxytype"}
_COLLECTIONS = {"list", "set", "frozenset", "deque", "sequence", "mutablesequence", "abstractset"}
_COLLECTIONS |= {"collection", "iterable", "iterator", "generator", "valuesview", "keysview"}
_COLLECTIONS |= {"asynciterable", "asynciterator", "asyncgenerator"}
# These annotations name one concrete type, so they show which operations a container supports.
_KINDS: dict[str, type] = {"list": list, "tuple": tuple, "deque": collections.deque, "set": set}
_KINDS |= {"frozenset": frozenset, "iterator": types.GeneratorType}
_KINDS |= {"generator": types.GeneratorType}
_MAX_ALIAS_DEPTH = 8  # The limit is needed because an alias may refer to itself.


def value_of_annotation(
    program: Program, scope: Scope, node: cst.BaseExpression, depth: int = 0
) -> Value:
    """Return the value for an annotation in `scope`. `depth` counts the aliases followed."""

    def describe(part: cst.BaseExpression) -> Value:
        return limit_size(value_of_annotation(program, scope, part, depth))

    program.budget.spend()
    if isinstance(node, cst.SimpleString):
        program.budget.spend(len(node.value))
        inner = parse_quoted(node)
        return describe(inner) if inner else None
    if isinstance(node, cst.BinaryOperation):
        return union([describe(node.left), describe(node.right)])
    # This is the value of `T = TypeVar("T", bound=…)` or of a NewType.
    if isinstance(node, cst.Call):
        bounds = [a.value for a in node.args[1:] if not a.keyword or a.keyword.value == "bound"]
        return union(map(describe, bounds))
    head, arguments, is_variadic = node, [], False
    if isinstance(node, cst.Subscript):
        head = node.value
        arguments = [e.slice.value for e in node.slice if isinstance(e.slice, cst.Index)]
        is_variadic = any(isinstance(e.slice, cst.Index) and e.slice.star for e in node.slice)
    found = program.resolve_expression(scope, head)
    if isinstance(found, Class):
        return Instance(found)
    if isinstance(found, Variable) and found.value and depth < _MAX_ALIAS_DEPTH:
        return value_of_annotation(program, found.scope, found.value, depth + 1)
    if not isinstance(found, External):
        return None
    name = found.name.rpartition(".")[2].lower()
    if name == "self":
        owner = scope if isinstance(scope, Class) else scope.parent
        return Instance(owner) if isinstance(owner, Class) else None
    if name == "any":
        return None
    if name == "callable":
        return CALLABLE
    if name in _SCALARS or name in _NUMBERS:
        return NUMBER if name in _NUMBERS else SCALAR
    if not arguments:
        return NONE if found == NONE else OBJECT
    if name == "tuple" and is_variadic:
        return CollectionValue(None, kinds=(tuple,))
    if name == "tuple" and not isinstance(arguments[-1], cst.Ellipsis):
        return TupleValue(tuple(map(describe, arguments)))
    if name == "tuple" or name in _COLLECTIONS:
        return CollectionValue(
            describe(arguments[0]), kinds=(_KINDS[name],) if name in _KINDS else ()
        )
    if name == "awaitable":
        return Deferred(describe(arguments[0]))
    if name in _MAPPINGS:
        return MappingValue(describe(arguments[0]), describe(arguments[-1]))
    if name in ("optional", "union"):
        return union(map(describe, arguments))
    if name == "type":
        kinds = union_items(describe(arguments[0]))
        return union(kind.cls if isinstance(kind, Instance) else None for kind in kinds)
    return describe(arguments[0]) if name in _QUALIFIERS else OBJECT


def type_arguments(program: Program, cls: Class) -> dict[Class, Class]:
    """Map the bound of each type variable in an engine base to the class that we substitute.

    For `class Mine(Builder[Own])`, where `Builder` is generic in a variable bound to `Metadata`,
    the result is `{Metadata: Own}`.
    """
    given: dict[Class, Class] = {}
    for ours in reversed(
        [each for each in program.mro_classes(cls) if not program.in_engine(each)]
    ):
        for base, arguments in _subscripted_bases(program, ours):
            generics = _subscripted_bases(program, base) if isinstance(base, Class) else ()
            for _, bounds in generics:
                for bound, argument in zip(bounds, arguments, strict=False):
                    if isinstance(bound, Instance) and isinstance(argument, Instance):
                        given[bound.cls] = argument.cls
    return given


def _subscripted_bases(program: Program, cls: Class) -> Iterator[tuple[object, list[Value]]]:
    assert cls.parent
    for base in (argument.value for argument in cls.node.bases):
        if isinstance(base, cst.Subscript):
            parts = [e.slice.value for e in base.slice if isinstance(e.slice, cst.Index)]
            arguments = [value_of_annotation(program, cls.parent, part) for part in parts]
            yield program.resolve_expression(cls.parent, base.value), arguments


def parse_quoted(node: cst.SimpleString) -> cst.BaseExpression | None:
    """Parse a quoted annotation. Return None if it is prose, which Python allows."""
    if len(node.value) > limits.QUOTED_ANNOTATION:
        raise SourceError(
            f"a quoted annotation has over {limits.QUOTED_ANNOTATION:,} characters, the limit"
        )
    try:
        enforce_statement_limits(node.raw_value, "a quoted annotation")
        return cst.parse_expression(f"({node.raw_value}\n)")
    except PARSE_ERRORS:
        return None
