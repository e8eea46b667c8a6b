"""Turns an annotation into what is known about the values that it describes."""

from __future__ import annotations

import collections
import types
from collections.abc import Iterator

import libcst as cst

from ucm_adapt.check import limits
from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.resolve.names.definitions import Class, Scope, Variable
from ucm_adapt.check.resolve.names.program import Foreign, Program
from ucm_adapt.check.resolve.types.values import (
    CALLABLE,
    NONE,
    NUMBER,
    PLAIN,
    SCALAR,
    Collection,
    Deferred,
    Instance,
    Row,
    Table,
    Value,
    bounded,
    either,
    options,
)
from ucm_adapt.check.source.outline import PARSE_ERRORS, refuse_excess

_NUMBERS = {"bool", "float", "int"}
_SCALARS = {"bytes", "literal", "str"}
_TRANSPARENT = {"annotated", "classvar", "final", "initvar", "notrequired", "required"}
_TRANSPARENT |= {"skipvalidation"}
_TABLES = {"dict", "defaultdict", "ordereddict", "mapping", "mutablemapping", "mappingproxytype"}
_COLLECTIONS = {"list", "set", "frozenset", "deque", "sequence", "mutablesequence", "abstractset"}
_COLLECTIONS |= {"collection", "iterable", "iterator", "generator", "valuesview", "keysview"}
_COLLECTIONS |= {"asynciterable", "asynciterator", "asyncgenerator"}
# The annotations that leave no doubt about what syntax a container allows.
_KINDS: dict[str, type] = {"list": list, "tuple": tuple, "deque": collections.deque, "set": set}
_KINDS |= {"frozenset": frozenset, "iterator": types.GeneratorType}
_KINDS |= {"generator": types.GeneratorType}
_DEEPEST_ALIAS = 8  # an alias may refer to itself


def described(program: Program, scope: Scope, node: cst.BaseExpression, depth: int = 0) -> Value:
    def describe(part: cst.BaseExpression) -> Value:
        return bounded(described(program, scope, part, depth))

    program.budget.spend()
    if isinstance(node, cst.SimpleString):
        program.budget.spend(len(node.value))
        inner = unquoted(node)
        return describe(inner) if inner else None
    if isinstance(node, cst.BinaryOperation):
        return either([describe(node.left), describe(node.right)])
    if isinstance(node, cst.Call):  # the value of `T = TypeVar("T", bound=…)` or of a NewType
        bounds = [a.value for a in node.args[1:] if not a.keyword or a.keyword.value == "bound"]
        return either(map(describe, bounds))
    head, arguments, is_open = node, [], False
    if isinstance(node, cst.Subscript):
        head = node.value
        arguments = [e.slice.value for e in node.slice if isinstance(e.slice, cst.Index)]
        is_open = any(isinstance(e.slice, cst.Index) and e.slice.star for e in node.slice)
    found = program.denote(scope, head)
    if isinstance(found, Class):
        return Instance(found)
    if isinstance(found, Variable) and found.value and depth < _DEEPEST_ALIAS:
        return described(program, found.scope, found.value, depth + 1)
    if not isinstance(found, Foreign):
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
        return NONE if found == NONE else PLAIN
    if name == "tuple" and is_open:
        return Collection(None, kinds=(tuple,))
    if name == "tuple" and not isinstance(arguments[-1], cst.Ellipsis):
        return Row(tuple(map(describe, arguments)))
    if name == "tuple" or name in _COLLECTIONS:
        return Collection(describe(arguments[0]), kinds=(_KINDS[name],) if name in _KINDS else ())
    if name == "awaitable":
        return Deferred(describe(arguments[0]))
    if name in _TABLES:
        return Table(describe(arguments[0]), describe(arguments[-1]))
    if name in ("optional", "union"):
        return either(map(describe, arguments))
    if name == "type":
        kinds = options(describe(arguments[0]))
        return either(kind.cls if isinstance(kind, Instance) else None for kind in kinds)
    return describe(arguments[0]) if name in _TRANSPARENT else PLAIN


def type_arguments(program: Program, cls: Class) -> dict[Class, Class]:
    """By the bound of each type variable of a base, the class that our code puts in its place."""
    given: dict[Class, Class] = {}
    for ours in reversed([each for each in program.classes(cls) if not program.in_engine(each)]):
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
            arguments = [described(program, cls.parent, part) for part in parts]
            yield program.denote(cls.parent, base.value), arguments


def unquoted(node: cst.SimpleString) -> cst.BaseExpression | None:
    """The expression in a quoted annotation. None if it is prose, which Python allows."""
    if len(node.value) > limits.QUOTED_ANNOTATION:
        raise SourceError(
            f"a quoted annotation has over {limits.QUOTED_ANNOTATION:,} characters, the limit"
        )
    try:
        refuse_excess(node.raw_value, "a quoted annotation")
        return cst.parse_expression(f"({node.raw_value}\n)")
    except PARSE_ERRORS:
        return None
