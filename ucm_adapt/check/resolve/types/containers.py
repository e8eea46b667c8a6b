"""Infers the values of container literals, comprehensions and subscripts."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import libcst as cst

from ucm_adapt.check.resolve.names.constructors import named_tuple_fields
from ucm_adapt.check.resolve.names.definitions import Class
from ucm_adapt.check.resolve.names.program import External
from ucm_adapt.check.resolve.types import operations
from ucm_adapt.check.resolve.types.frame import Frame
from ucm_adapt.check.resolve.types.narrowing import narrow
from ucm_adapt.check.resolve.types.observer import Usage
from ucm_adapt.check.resolve.types.values import (
    NONE,
    CollectionValue,
    Instance,
    MappingValue,
    TupleValue,
    Value,
    element,
    item,
    union,
)
from ucm_adapt.check.source.syntax import child_expressions, literal_value

_ITEM_ACCESS = {Usage.STORED: operations.ITEM_WRITE, Usage.DELETED: operations.ITEM_DELETION}


def evaluate_sequence(frame: Frame, node: cst.Tuple | cst.List | cst.Set) -> Value:
    """Evaluate `(a, b)`, `[a, *b]` or `{a, b}`. An empty one has elements of type NONE."""
    entries = [(frame.value(e.value), isinstance(e, cst.StarredElement)) for e in node.elements]
    if isinstance(node, cst.Tuple) and entries and not any(starred for _, starred in entries):
        return TupleValue(tuple(value for value, _ in entries))
    elements = [frame.iterate(value) if starred else value for value, starred in entries]
    return CollectionValue(union([NONE, *elements]))


def evaluate_dict(frame: Frame, node: cst.Dict) -> Value:
    """Evaluate `{a: b, **c}` as the union of one mapping for each entry."""
    mappings = [
        MappingValue(frame.value(entry.key), frame.value(entry.value))
        if isinstance(entry, cst.DictElement)
        else frame.value(entry.value)
        for entry in node.elements
    ]
    for mapping in mappings:
        frame.observer.operation(mapping, operations.KEYWORDS)
    return MappingValue(union([NONE, *map(element, mappings)]), union([NONE, *map(item, mappings)]))


def evaluate_comprehension(frame: Frame, node: cst.BaseSimpleComp | cst.DictComp) -> Value:
    """Evaluate a comprehension in a frame of its own. Each clause guards all that follows it."""
    inner = frame.fork()
    clause: cst.CompFor | None = node.for_in
    with contextlib.ExitStack() as branches:
        while clause:
            iterable = inner.value(clause.iter, Usage.OPERAND)
            branches.enter_context(frame.observer.branch(iterable, True))
            inner.bind(clause.target, inner.iterate(iterable, bool(clause.asynchronous)))
            for each in clause.ifs:
                branches.enter_context(frame.observer.branch(inner.condition(each.test), True))
                inner.known |= narrow(inner, each.test, True)
            clause = clause.inner_for_in
        if isinstance(node, cst.DictComp):
            return MappingValue(inner.value(node.key), inner.value(node.value))
        return CollectionValue(inner.value(node.elt))


def evaluate_subscript(frame: Frame, node: cst.Subscript, usage: Usage) -> Value:
    """Evaluate `a[0]`, `a["key"]`, `a[1:]`, or a generic class such as `Queue[int]`."""
    container = frame.value(node.value, Usage.OPERAND)
    for part in node.slice:
        for operand in child_expressions(part):
            frame.value(operand, Usage.OPERAND)
    if usage is Usage.STORED:
        frame.forget_emptiness(node.value)
    first, key = node.slice[0].slice, None
    if isinstance(first, cst.Index) and len(node.slice) == 1:
        key = literal_value(first.value)
    access = _ITEM_ACCESS.get(usage, operations.ITEM_READ)
    frame.observer.operation(container, replace(access, key=key))
    if isinstance(container, Class):
        return container
    if isinstance(container, Instance):
        is_typed_dict = External("typing.TypedDict") in frame.program.mro(container.cls)
        if is_typed_dict and isinstance(key, str) and usage is not Usage.STORED:
            return frame.attribute(container, key, Usage.KEY)
        if not named_tuple_fields(frame.program, container.cls):
            return frame.special_method_result(container, "__getitem__")
        container = frame.as_container(container)
    if isinstance(first, cst.Index):
        return item(container, key if isinstance(key, int) else None)
    # A slice keeps the container's type, except that a tuple's length is no longer known.
    return CollectionValue(element(container)) if isinstance(container, TupleValue) else container
