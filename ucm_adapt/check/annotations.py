"""Turns an annotation into what is known about the values that it describes."""

from __future__ import annotations

import libcst as cst

from ucm_adapt.check.definitions import Class, Scope, Variable
from ucm_adapt.check.program import Foreign, Program
from ucm_adapt.check.values import (
    CALLABLE,
    NONE,
    PLAIN,
    SCALAR,
    Collection,
    Instance,
    Row,
    Table,
    Value,
    either,
    options,
)

_SCALARS = {"bool", "bytes", "float", "int", "literal", "str"}
_TRANSPARENT = {"annotated", "classvar", "final", "initvar", "notrequired", "required"}
_TRANSPARENT |= {"skipvalidation", "awaitable"}
_TABLES = {"dict", "defaultdict", "ordereddict", "mapping", "mutablemapping", "mappingproxytype"}
_COLLECTIONS = {"list", "set", "frozenset", "deque", "sequence", "mutablesequence", "abstractset"}
_COLLECTIONS |= {"collection", "iterable", "iterator", "generator", "valuesview", "keysview"}
_COLLECTIONS |= {"asynciterable", "asynciterator", "asyncgenerator"}
_DEEPEST_ALIAS = 8  # an alias may refer to itself


def described(program: Program, scope: Scope, node: cst.BaseExpression, depth: int = 0) -> Value:
    def describe(part: cst.BaseExpression) -> Value:
        return described(program, scope, part, depth)

    if isinstance(node, cst.SimpleString):
        inner = unquoted(node)
        return describe(inner) if inner else None
    if isinstance(node, cst.BinaryOperation):
        return either([describe(node.left), describe(node.right)])
    if isinstance(node, cst.Call):  # the value of `T = TypeVar("T", bound=…)` or of a NewType
        bounds = [a.value for a in node.args[1:] if not a.keyword or a.keyword.value == "bound"]
        return either(map(describe, bounds))
    head, arguments = node, []
    if isinstance(node, cst.Subscript):
        head = node.value
        arguments = [e.slice.value for e in node.slice if isinstance(e.slice, cst.Index)]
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
    if name in _SCALARS:
        return SCALAR
    if not arguments:
        return NONE if found == NONE else PLAIN
    if name == "tuple" and not isinstance(arguments[-1], cst.Ellipsis):
        return Row(tuple(map(describe, arguments)))
    if name == "tuple" or name in _COLLECTIONS:
        return Collection(describe(arguments[0]))
    if name in _TABLES:
        return Table(describe(arguments[0]), describe(arguments[-1]))
    if name in ("optional", "union"):
        return either(map(describe, arguments))
    if name == "type":
        kinds = options(describe(arguments[0]))
        return either(kind.cls if isinstance(kind, Instance) else None for kind in kinds)
    return describe(arguments[0]) if name in _TRANSPARENT else PLAIN


def unquoted(node: cst.SimpleString) -> cst.BaseExpression | None:
    """The expression in a quoted annotation. None if it is prose, which Python allows."""
    try:
        return cst.parse_expression(f"({node.raw_value}\n)")
    except cst.ParserSyntaxError:
        return None
