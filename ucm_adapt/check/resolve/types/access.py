"""Why an attribute cannot be assigned, or cannot be read from a built-in type."""

from __future__ import annotations

import collections
import re

from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Variable
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.resolve.types.values import NONE, Collection, Row, Table, Value

_FROZEN = re.compile(r"\bfrozen\s*=\s*True\b")
_OF_MAPPINGS = {*dir(collections.OrderedDict), *dir(collections.defaultdict)}
_OF_COLLECTIONS = {*dir(list), *dir(set), *dir(collections.deque)}
_OF_SCALARS = {*dir(str), *dir(bytes), *dir(int), *dir(float)}


def read_only(program: Program, cls: Class, name: str) -> tuple[Definition, str] | None:
    """The engine's member that refuses `instance.name = …`, and what it is."""
    # A property takes precedence over the instance, so only class bodies count.
    for ancestor in program.classes(cls):
        bindings = ancestor.lookup(name)
        functions = [d for d in bindings if isinstance(d, Function)]
        if bindings and program.in_engine(ancestor):
            decorators = {decorator for f in functions for decorator in f.decorators}
            if "property" in decorators and "setter" not in decorators:
                return functions[0], "a property without a setter"
            header = (ancestor.statement, *ancestor.statement.decorators)
            if not functions and any(_FROZEN.search(part.text) for part in header):
                return bindings[0], "a field of a frozen class"
        if any(not isinstance(d, Variable) or d.value for d in bindings):
            break
    return None


def shape(value: Value) -> str | None:
    """What kind of container it is, as far as annotations are told apart."""
    if isinstance(value, Table):
        return "a mapping"
    return "a sequence or set" if isinstance(value, (Collection, Row)) else None


def lacking(value: Value, name: str) -> str | None:
    """What a container or a scalar is, if nothing of that kind has the attribute."""
    if isinstance(value, Table):
        return None if name in _OF_MAPPINGS else shape(value)
    if isinstance(value, (Collection, Row)):
        return None if name in _OF_COLLECTIONS else shape(value)
    if value == NONE:
        return None
    return None if name in _OF_SCALARS else "a string or number"
