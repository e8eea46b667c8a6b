"""The rules for calls: the arguments must fit the signature, and a coroutine must be awaited."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import libcst as cst

from ucm_adapt.check.findings import Kind, Role
from ucm_adapt.check.resolve.names.constructors import constructor
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Variable
from ucm_adapt.check.resolve.names.signatures import (
    Arguments,
    Signature,
    call_mismatches,
    may_be_a_coincidence,
)
from ucm_adapt.check.resolve.types.annotations import value_of_annotation
from ucm_adapt.check.resolve.types.observer import ArgumentValues, Usage
from ucm_adapt.check.resolve.types.values import (
    BoundMethod,
    CollectionValue,
    Instance,
    MappingValue,
    TupleValue,
    Value,
    Wrapped,
    is_scalar,
    union_items,
)
from ucm_adapt.check.rules.context import RuleContext
from ucm_adapt.check.rules.plugins.guards import Guard
from ucm_adapt.check.rules.plugins.suppressions import Suppressions


def check_call(
    context: RuleContext,
    callees: Sequence[Value],
    node: cst.Call,
    given: ArgumentValues,
    usage: Usage,
) -> None:
    """Check one call against each function or class that its callee may be."""
    arguments = Arguments.of(node)
    earlier_findings, rejections = len(context.findings), 0
    for callee in callees:
        count = len(context.findings)
        match callee:
            case Class():
                context.instantiated.add(callee)
                _check_construction(context, callee, arguments, given, inherited=False)
            case Instance(cls, via_super=True):  # The call is `super().__init__(…)`.
                _check_construction(context, cls, arguments, given, inherited=True)
            case Function() | BoundMethod():
                _check_function_call(context, callee, arguments, given, usage)
            case Wrapped(target):
                for keyword in arguments.keywords:
                    context.require_parameter(target, keyword)
        if len(context.findings) > count:
            rejections += 1
    # A plugin often tells a union's members apart in ways that the check does not follow.
    # So its call is broken only if every possible callee rejects it.
    if rejections < len(callees) and not context.strict:
        context.keep_first_findings(earlier_findings)


def _check_construction(
    context: RuleContext, cls: Class, arguments: Arguments, given: ArgumentValues, inherited: bool
) -> None:
    program = context.program
    if isinstance(initializer := program.member(cls, "__init__", inherited), Function):
        _record_arguments(context, initializer, initializer.bound_signature, arguments, given)
    if not (program.engine_base(cls) and (found := constructor(program, cls, inherited))):
        return
    definition, signature = found
    _check_arguments(
        context,
        definition,
        signature,
        arguments,
        lambda suppressions: suppressions.for_construction(cls, arguments, inherited),
    )
    if isinstance(definition, Class):  # The constructor is generated, so a keyword sets a field.
        for keyword in arguments.keywords:
            if isinstance(member := program.member(cls, keyword), Variable):
                context.use(member, Role.WRITES)


def _check_function_call(
    context: RuleContext,
    callee: Function | BoundMethod,
    arguments: Arguments,
    given: ArgumentValues,
    usage: Usage,
) -> None:
    receiver = None
    if isinstance(callee, BoundMethod):
        function, signature = callee.function, callee.function.bound_signature
        receiver = None if callee.is_exact else callee.receiver
    else:
        function, signature = callee, callee.signature
    _record_arguments(context, function, signature, arguments, given)
    if not context.program.in_engine(function):
        return
    _check_arguments(
        context,
        function,
        signature,
        arguments,
        lambda suppressions: suppressions.for_call(function, receiver, arguments),
    )
    _check_positions(context, function, signature, given.positional[: len(arguments.positional)])
    # An asynchronous generator or context manager is rightly called without `await`.
    if function.is_async and usage is not Usage.AWAITED and not function.is_generator:
        discarded = isinstance(context.statement.node, cst.Expr) or usage is Usage.OPERAND
        suppression = None if discarded else "it may be awaited elsewhere"
        detail = "it is a coroutine function, and the call is not awaited"
        context.report(Kind.BECAME_ASYNC, function.symbol, detail, function.name, suppression)


def _check_arguments(
    context: RuleContext,
    callee: Definition,
    signature: Signature,
    arguments: Arguments,
    find_suppression: Callable[[Suppressions], str | None],
) -> None:
    """Bind the arguments to the signature. `find_suppression` is slow, so it is called lazily."""
    if not context.program.in_engine(callee):
        return
    context.use(callee, Role.CALLS)
    mismatches = list(call_mismatches(arguments, signature))
    suppression = context.if_guarded(Guard.CALL)
    if mismatches and context.suppressions and not suppression:
        suppression = find_suppression(context.suppressions)
        if may_be_a_coincidence(arguments, signature):
            suppression = "the name may be chance"
    for kind, detail in mismatches:
        context.report(kind, callee.symbol, detail, callee.name, suppression)


def _check_positions(
    context: RuleContext, function: Function, signature: Signature, given: Sequence[Value]
) -> None:
    """Report a container that is passed for a scalar, a sign that the parameters have moved."""
    for value, slot in zip(given, signature.positional, strict=False):
        if not (isinstance(value, (CollectionValue, MappingValue, TupleValue)) and slot.annotation):
            continue
        expected = value_of_annotation(context.program, function, slot.annotation)
        if all(map(is_scalar, union_items(expected))):
            detail = f"gets a container in the place of `{slot.name}`: it takes {signature}"
            suppression = context.if_guarded(Guard.CALL)
            context.report(
                Kind.PARAMETER_REORDERED, function.symbol, detail, function.name, suppression
            )


def _record_arguments(
    context: RuleContext,
    function: Function,
    signature: Signature,
    arguments: Arguments,
    given: ArgumentValues,
) -> None:
    """Remember what a plugin passes to its own function, for `Suppressions.for_argument`."""
    if context.strict or context.program.in_engine(function):
        return
    names = [p.name for p in signature.positional[: len(arguments.positional)]]
    by_position = zip(names, given.positional, strict=False)
    for name, value in (*by_position, *given.keywords.items()):
        context.references.add_argument(function, name, value)
