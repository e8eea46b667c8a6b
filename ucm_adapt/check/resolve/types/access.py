"""Says whether an attribute can be assigned or read, and whether two types are compatible."""

from __future__ import annotations

import collections
import re

from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Variable
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.resolve.types.values import (
    NONE,
    CollectionValue,
    Instance,
    MappingValue,
    TupleValue,
    Value,
    union_items,
)

_FROZEN = re.compile(r"\bfrozen\s*=\s*True\b")
_MAPPING_ATTRIBUTES = {*dir(collections.OrderedDict), *dir(collections.defaultdict)}
_COLLECTION_ATTRIBUTES = {*dir(list), *dir(set), *dir(collections.deque)}
_SCALAR_ATTRIBUTES = {*dir(str), *dir(bytes), *dir(int), *dir(float)}


def read_only(program: Program, cls: Class, name: str) -> tuple[Definition, str] | None:
    """Return the engine member that forbids `instance.name = …`, with a description of it."""
    # A property takes precedence over an instance's own attribute, so only class bodies count.
    for ancestor in program.mro_classes(cls):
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
    """Describe the kind of container, or return None. Only mappings are told from the rest."""
    if isinstance(value, MappingValue):
        return "a mapping"
    return "a sequence or set" if isinstance(value, (CollectionValue, TupleValue)) else None


def lacking_kind(value: Value, name: str) -> str | None:
    """Describe a container or a scalar if no built-in type of its kind has the attribute."""
    if isinstance(value, MappingValue):
        return None if name in _MAPPING_ATTRIBUTES else shape(value)
    if isinstance(value, (CollectionValue, TupleValue)):
        return None if name in _COLLECTION_ATTRIBUTES else shape(value)
    if value == NONE:
        return None
    return None if name in _SCALAR_ATTRIBUTES else "a string or number"


def type_mismatch(program: Program, given: Value, expected: Value) -> tuple[str, str] | None:
    """Describe both types if they are unrelated classes or different kinds of container."""
    given_items, expected_items = union_items(given), union_items(expected)
    given_shapes, expected_shapes = list(map(shape, given_items)), list(map(shape, expected_items))
    if all(given_shapes) and all(expected_shapes):
        if set(given_shapes) & set(expected_shapes):
            return None
        return str(given_shapes[0]), str(expected_shapes[0])
    given_classes = [each.cls for each in given_items if isinstance(each, Instance)]
    expected_classes = [each.cls for each in expected_items if isinstance(each, Instance)]
    if not expected_classes or len(given_classes) != len(given_items):
        return None
    for one in expected_classes:
        if any(one in program.mro(other) or other in program.mro(one) for other in given_classes):
            return None
    return f"a {given_classes[0].name}", f"a {expected_classes[0].name}"
