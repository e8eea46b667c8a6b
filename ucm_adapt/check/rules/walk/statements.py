"""Evaluates assignments, other simple statements, and the headers of loops and `with`."""

from __future__ import annotations

import libcst as cst

from ucm_adapt.check.resolve.names.definitions import Variable
from ucm_adapt.check.resolve.types import reachability
from ucm_adapt.check.resolve.types.evaluator import Evaluator
from ucm_adapt.check.resolve.types.observer import Usage
from ucm_adapt.check.resolve.types.values import (
    CALLABLE,
    NONE,
    CollectionValue,
    Instance,
    StaticCondition,
    TupleValue,
    Value,
    element,
    union,
    union_items,
)
from ucm_adapt.check.rules.plugins import guards
from ucm_adapt.check.rules.plugins.guards import Guard
from ucm_adapt.check.rules.uses import UseChecker
from ucm_adapt.check.rules.walk.parameters import visit_annotation
from ucm_adapt.check.source.outline import Statement
from ucm_adapt.check.source.syntax import child_expressions


def visit_statement(context: UseChecker, frame: Evaluator, statement: Statement) -> Guard:
    """Evaluate a statement without its body, and return the guard that applies to the body."""
    match node := statement.node:
        case cst.Assign():
            value = frame.value(node.value)
            for target in (each.target for each in node.targets):
                frame.bind(target, _with_declared_type(frame, target, value))
                _record_truth(frame, target, node.value, value)
        case cst.AnnAssign():
            _annotated_assignment(context, frame, node)
        case cst.AugAssign():
            _augmented_assignment(frame, node)
        case cst.For():
            iterable = frame.value(node.iter, Usage.OPERAND)
            frame.bind(node.target, frame.iterate(iterable, bool(node.asynchronous)))
            return guards.for_outcome(iterable, True)
        case cst.While():
            test = frame.condition(node.test)
            frame.known |= frame.narrow(node.test, True)
            return guards.for_outcome(test, True)
        case cst.With():
            for item in node.items:
                manager = frame.value(item.item, Usage.OPERAND)
                entered = frame.enter(manager, bool(node.asynchronous))
                if item.asname:
                    frame.bind(item.asname.name, entered)
            return guards.caught_by(statement)
        case cst.Assert():
            frame.condition(node.test)
            if node.msg:
                frame.value(node.msg, Usage.OPERAND)
            frame.known |= frame.narrow(node.test, True)
        case _:
            usage = Usage.DELETED if isinstance(node, cst.Del) else Usage.PASSED
            for child in child_expressions(node):
                frame.value(child, usage)
    return Guard.NOTHING


def _annotated_assignment(context: UseChecker, frame: Evaluator, node: cst.AnnAssign) -> None:
    declared = visit_annotation(context, frame, node.annotation, frame.scope)
    value = None
    if node.value:
        usage = Usage.CALLBACK if CALLABLE in union_items(declared) else Usage.PASSED
        value = frame.value(node.value, usage)
    frame.bind(node.target, reachability.static_condition(value) or declared)
    _record_truth(frame, node.target, node.value, value)


def _augmented_assignment(frame: Evaluator, node: cst.AugAssign) -> None:
    before = frame.value(node.target, Usage.OPERAND)
    frame.apply_operator(node.operator, before, frame.value(node.value, Usage.OPERAND))
    if not isinstance(node.target, cst.Name):
        frame.value(node.target, Usage.STORED)
    elif isinstance(before, (StaticCondition, TupleValue)):
        # After `+=`, neither a tuple's length nor a container's emptiness is known.
        frame.bind(node.target, CollectionValue(element(before)))
    else:
        frame.known.pop(reachability.truth_key(node.target.value), None)


def _with_declared_type(frame: Evaluator, target: cst.BaseExpression, value: Value) -> Value:
    """Keep a variable's annotated type, unless the new value is an instance of a known class."""
    if isinstance(target, cst.Name) and not isinstance(value, Instance):
        variable = frame.program.resolve(frame.scope, target.value)
        if isinstance(variable, Variable) and variable.annotation:
            return union([frame.inference.value_of(variable), value or NONE])
    return value


def _record_truth(
    frame: Evaluator, target: cst.BaseExpression, source: cst.BaseExpression | None, value: Value
) -> None:
    """Remember that a plugin's variable starts empty, or holds the result of a feature test."""
    if not (frame.inference.plugin and isinstance(target, cst.Name) and source):
        return
    # A literal such as `[]` is surely empty. An attribute that is inferred to be None is not,
    # because any other code may have assigned to it.
    is_literal = not isinstance(source, (cst.Attribute, cst.Call, cst.Subscript))
    is_empty = is_literal and all(option in reachability.EMPTY for option in union_items(value))
    if truth := frame.static_truth(source) or (NONE if is_empty else None):
        frame.known[reachability.truth_key(target.value)] = truth
