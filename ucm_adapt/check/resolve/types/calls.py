"""Infers the result of a call, with special cases for built-ins such as `getattr` and `super`."""

from __future__ import annotations

import libcst as cst

from ucm_adapt.check.findings import Severity, severity_of
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function
from ucm_adapt.check.resolve.names.program import External, Missing, is_our_function
from ucm_adapt.check.resolve.types import operations, reachability, values
from ucm_adapt.check.resolve.types.annotations import value_of_annotation
from ucm_adapt.check.resolve.types.frame import REFLECTION, Frame
from ucm_adapt.check.resolve.types.observer import ArgumentValues, Usage
from ucm_adapt.check.resolve.types.values import (
    ALWAYS_FALSE,
    ALWAYS_TRUE,
    NUMBER,
    OBJECT,
    SCALAR,
    TRUTH_UNKNOWN,
    BoundMethod,
    CollectionValue,
    Instance,
    MappingValue,
    StaticCondition,
    TupleValue,
    Value,
    Wrapped,
    element,
    union,
    union_items,
)
from ucm_adapt.check.source.syntax import dotted_name, string_value

_VARIANT = "ucm_adapt.compat.matrix:variant"
_REFLECTIVE_FUNCTIONS = {
    "builtins.dir",
    "builtins.vars",
    "dataclasses.fields",
    "inspect.signature",
    "inspect.getfullargspec",
}


def evaluate_call(frame: Frame, node: cst.Call, usage: Usage) -> Value:
    """Evaluate the callee and the arguments, report the call, and return its result."""
    if isinstance(node.func, cst.Attribute):
        owner = frame.value(node.func.value, Usage.OPERAND)
        callee = frame.attribute(owner, node.func.attr.value, Usage.CALLED)
    else:
        owner, callee = None, frame.value(node.func, Usage.CALLED)
        frame.observer.operation(callee, operations.CALL)
    given = _arguments(frame, node, callee)
    result = _dispatch(frame, node, owner, callee, given, usage)
    plugin = frame.inference.plugin
    version_test = plugin.version_tests.of_call(frame.scope, node) if plugin else None
    return version_test or result


def evaluate_lambda(frame: Frame, node: cst.Lambda, argument: Value) -> Value:
    """Evaluate the body of a lambda, with `argument` as the value of each parameter."""
    names = (p.name.value for p in (*node.params.params, *node.params.kwonly_params))
    frame.fork(dict.fromkeys(names, argument)).value(node.body)
    return values.CALLABLE


def _arguments(frame: Frame, node: cst.Call, callee: Value) -> ArgumentValues:
    # A coroutine that goes to `asyncio.create_task` or `asyncio.gather` is awaited there.
    awaits = isinstance(callee, External) and callee.name.startswith("asyncio.")
    positional: list[Value] = []
    keywords = {}
    for argument in node.args:
        is_key = argument.keyword is not None and argument.keyword.value == "key"
        if is_key and isinstance(argument.value, cst.Lambda):
            # In `sorted(blocks, key=lambda b: …)`, `b` is an element of `blocks`.
            evaluate_lambda(frame, argument.value, element(positional[0]) if positional else None)
            continue
        value = frame.value(argument.value, Usage.AWAITED if awaits else Usage.PASSED)
        if argument.keyword:
            keywords[argument.keyword.value] = value
        elif argument.star == "**":
            frame.observer.operation(value, operations.KEYWORDS)
        else:
            positional.append(frame.iterate(value) if argument.star else value)
    return ArgumentValues(positional, keywords)


def _dispatch(
    frame: Frame, node: cst.Call, owner: Value, callee: Value, given: ArgumentValues, usage: Usage
) -> Value:
    """Infer the result by the kind of callee. `owner` is the `a` of a method call `a.b()`."""
    arguments, method = given.positional, ""
    if isinstance(node.func, cst.Attribute):
        receiver, method = node.func.value, node.func.attr.value
        path = dotted_name(receiver) or ""
        # A mapping that is empty on this release stays empty while it is only read.
        only_reads = method in ("get", "items", "keys", "values") and len(node.args) < 2
        if only_reads and ALWAYS_FALSE in (owner, frame.static_truth(receiver)):
            return ALWAYS_FALSE
        frame.forget_emptiness(receiver)
        if isinstance(owner, StaticCondition) and path:
            frame.known[path] = None
        kinds = (CollectionValue, MappingValue, TupleValue)
        if containers := [option for option in union_items(owner) if isinstance(option, kinds)]:
            if method in ("append", "add") and path in frame.known:
                frame.known[path] = CollectionValue(union([element(owner), *arguments]))
            return union(values.container_method(container, method) for container in containers)
    if is_our_function(callee, _VARIANT):
        return _variant(frame, node, arguments)
    if isinstance(callee, External):
        return _external_call(frame, callee.name, node, given)
    is_super_init = isinstance(owner, Instance) and owner.via_super and method == "__init__"
    frame.observer.call([owner] if is_super_init else union_items(callee), node, given, usage)
    result = union(_result(frame, option) for option in union_items(callee))
    return TRUTH_UNKNOWN if _is_signature_test(frame, node, arguments, result) else result


def _result(frame: Frame, callee: Value) -> Value:
    match callee:
        case Class():
            return Instance(callee)
        case Function():
            return frame.inference.result_of(callee)
        case BoundMethod(function) | Wrapped(function):
            return frame.inference.result_of(function)
    return OBJECT if isinstance(callee, External) else None


def _is_signature_test(frame: Frame, node: cst.Call, arguments: list[Value], result: Value) -> bool:
    """Recognise a plugin's own feature test, such as `takes_keyword(engine_function, "name")`."""
    if not (len(arguments) == len(node.args) == 2 and string_value(node.args[1].value)):
        return False
    return (
        frame.inference.plugin is not None
        and result == NUMBER  # The annotation `bool` gives NUMBER.
        and isinstance(arguments[0], (Class, Function, BoundMethod))
        and frame.is_from_engine(arguments[0])
    )


def _external_call(frame: Frame, name: str, node: cst.Call, given: ArgumentValues) -> Value:
    """Infer the result of a function whose source is not read, such as `builtins.sorted`."""
    arguments = given.positional
    if not any(argument.star for argument in node.args):
        for value, operation in operations.by_function(name, arguments):
            frame.observer.operation(value, operation)
    if name == "dataclasses.replace" and arguments:
        for keyword in given.keywords:
            frame.attribute(arguments[0], keyword, Usage.CALLBACK)
    if frame.inference.plugin and arguments:
        if name in _REFLECTIVE_FUNCTIONS and frame.is_from_engine(arguments[0]):
            return REFLECTION
        if name in ("builtins.bool", "builtins.callable"):
            truth = frame.static_truth(node.args[0].value)
            return truth or reachability.static_condition(arguments[0]) or OBJECT
    if REFLECTION in (External(name), *arguments):
        return REFLECTION
    if name == "builtins.super":
        cls = arguments[0] if arguments else frame.scope.parent
        return Instance(cls, via_super=True) if isinstance(cls, Class) else None
    if name == "typing.cast" and node.args:
        return value_of_annotation(frame.program, frame.scope, node.args[0].value)
    if name in ("builtins.getattr", "builtins.hasattr") and len(node.args) >= 2:
        return _getattr(frame, node, arguments, is_hasattr=name == "builtins.hasattr")
    return values.builtin_result(name, arguments)


def _getattr(frame: Frame, node: cst.Call, arguments: list[Value], is_hasattr: bool) -> Value:
    """Treat `getattr` or `hasattr` with a constant name as a use of that attribute."""
    name = string_value(node.args[1].value)
    if name is None or not arguments:
        return None
    is_test = is_hasattr or len(arguments) > 2
    found = frame.attribute(arguments[0], name, Usage.FEATURE_TEST if is_test else Usage.PASSED)
    exists = _has_attribute(frame, arguments[0], name) if is_test else None
    if is_hasattr:
        return exists or SCALAR
    if exists == ALWAYS_FALSE:
        return reachability.as_static_condition(arguments[2])
    return union([found, *arguments[2:]])


def _has_attribute(frame: Frame, owner: Value, name: str) -> StaticCondition | None:
    """Decide a plugin's `hasattr` on an engine object, if the release's source shows the answer."""
    if not frame.inference.plugin:
        return None
    found = [frame.lookup(option, name) for option in union_items(owner)]
    if all(isinstance(f, Missing) and severity_of(f.kind) is Severity.BROKEN for f in found):
        return ALWAYS_FALSE
    defined = all(isinstance(f, Definition) and frame.program.in_engine(f) for f in found)
    return ALWAYS_TRUE if defined else None


def _variant(frame: Frame, node: cst.Call, arguments: list[Value]) -> Value:
    """Return what the matrix selects on this release for `variant("vllm", older, newer)`."""
    if not node.args or string_value(node.args[0].value) != frame.program.engine:
        return None
    functions = (a.function if isinstance(a, BoundMethod) else a for a in arguments[1:])
    candidates = {f.name: f for f in functions if isinstance(f, (Function, Class))}
    chosen = [name for name in candidates if name in frame.inference.variants]
    frame.observer.variant(list(candidates), chosen)
    return union(candidates[name] for name in chosen)
