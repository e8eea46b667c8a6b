"""Gives the parameters of a checked function their types, and evaluates annotations."""

from __future__ import annotations

import re

import libcst as cst

from ucm_adapt.check.resolve.names.definitions import Class, Function, Scope
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.resolve.types.annotations import parse_quoted, value_of_annotation
from ucm_adapt.check.resolve.types.evaluator import Evaluator
from ucm_adapt.check.resolve.types.observer import Usage
from ucm_adapt.check.resolve.types.reachability import truth_key
from ucm_adapt.check.resolve.types.values import (
    ALWAYS_TRUE,
    CollectionValue,
    Instance,
    MappingValue,
    ParameterPath,
    Value,
    mark_parameter,
)
from ucm_adapt.check.rules.plugins.guards import Guard
from ucm_adapt.check.rules.uses import UseChecker
from ucm_adapt.check.source.syntax import child_expressions, dotted_name


def bind_parameters(
    context: UseChecker,
    outer: Evaluator,
    frame: Evaluator,
    function: Function,
    original: Function | None,
) -> None:
    """Put the parameters of `function` in `frame`. Defaults and annotations run in `outer`.

    `original` is the engine function that `function` overrides or wraps, if any. A parameter
    without an annotation takes the type that `original` gives to the same name.
    """
    program, params = context.program, function.node.params
    receiver = function.signature.names[:1] if function.has_receiver else []
    for parameter in (*params.posonly_params, *params.params, *params.kwonly_params):
        if parameter.default:
            outer.value(parameter.default)
        name = parameter.name.value
        is_shared = original and original.signature.get(name) and name not in receiver
        shared_with = original if is_shared else None
        value = context.inference.value_of(program.resolve(shared_with or function, name))
        if parameter.annotation:
            given, value = value, visit_annotation(context, outer, parameter.annotation, function)
            if shared_with:
                context.check_annotation(shared_with, name, given, value)
            elif not original:
                value = mark_parameter(value, ParameterPath(function, name))
        frame.known[name] = value
        if parameter.default and not context.strict and _is_always_passed(program, function, name):
            frame.known[truth_key(name)] = ALWAYS_TRUE
    if isinstance(params.star_arg, cst.Param):
        each = visit_annotation(context, outer, params.star_arg.annotation, function)
        frame.known[params.star_arg.name.value] = CollectionValue(each)
    if params.star_kwarg:
        each = visit_annotation(context, outer, params.star_kwarg.annotation, function)
        frame.known[params.star_kwarg.name.value] = MappingValue(None, each)


def visit_annotation(
    context: UseChecker, frame: Evaluator, node: cst.Annotation | None, scope: Scope
) -> Value:
    """Check the names in an annotation, and return the value that it describes.

    For a plugin, a name that is missing here is only a note, since annotations rarely run.
    """
    if node is None:
        return None
    with context.guarded(Guard.EVERYTHING):
        _visit_names(frame, node.annotation)
    return value_of_annotation(context.program, scope, node.annotation)


def _visit_names(frame: Evaluator, node: cst.BaseExpression | None) -> None:
    """Evaluate each name, also inside quotes. The strings in a `Literal` are not names."""
    if isinstance(node, cst.SimpleString):
        _visit_names(frame, parse_quoted(node))
    elif node and dotted_name(node):
        frame.value(node, Usage.CALLBACK)
    elif isinstance(node, cst.Subscript) and (dotted_name(node.value) or "").endswith("Literal"):
        frame.value(node)
    elif node:
        for child in child_expressions(node):
            _visit_names(frame, child)


def _is_always_passed(program: Program, method: Function, name: str) -> bool:
    """Return whether the engine's base method requires an object for the parameter.

    The default in the plugin's override, as in `config=None`, is then meant for older releases.
    """
    if not isinstance(cls := method.parent, Class):
        return False
    base = program.member(cls, method.name, inherited=True)
    if not (isinstance(base, Function) and program.in_engine(base)):
        return False
    parameter = base.signature.get(name)
    if not (parameter and parameter.required and parameter.annotation):
        return False
    if re.search("None|Optional", cst.Module([]).code_for_node(parameter.annotation)):
        return False
    return isinstance(value_of_annotation(program, base, parameter.annotation), Instance)
