"""The rules for attributes: each must exist, be of the kind that is used, and be assignable."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ucm_adapt.check.findings import Kind, Role
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Module, Variable
from ucm_adapt.check.resolve.names.program import Missing, Program, Resolution
from ucm_adapt.check.resolve.types import access
from ucm_adapt.check.resolve.types.observer import Usage
from ucm_adapt.check.resolve.types.values import (
    CALLABLE,
    CollectionValue,
    Instance,
    MappingValue,
    TupleValue,
    Untyped,
    Value,
    is_scalar,
    origin_of,
    union_items,
)
from ucm_adapt.check.rules.context import RuleContext
from ucm_adapt.check.rules.plugins.guards import Guard

_ROLES = {Usage.CALLED: Role.CALLS, Usage.STORED: Role.WRITES}


def check_attribute(
    context: RuleContext,
    name: str,
    lookups: Sequence[tuple[Value, Resolution | None]],
    usage: Usage,
) -> None:
    """Check one use of an attribute. `lookups` pairs each possible owner with its definition."""
    if usage is Usage.FEATURE_TEST:
        context.tested_attributes.add(name)
    else:
        _check_built_in(context, name, [owner for owner, _ in lookups])
    # A plugin often tells a union's members apart in ways that the check does not follow.
    # So an attribute is missing only if all of them lack it, and the other rules skip unions.
    report_missing = context.strict or all(isinstance(found, Missing) for _, found in lookups)
    check_member = context.strict or len(lookups) == 1
    for owner, found in lookups:
        if usage is Usage.STORED and isinstance(owner, Instance) and check_member:
            _check_assignable(context, owner, name)
        if isinstance(owner, Untyped) and context.strict:
            detail = f"`{name}` is read from it, and the engine does not annotate it"
            context.report(Kind.UNTYPED, owner.origin, detail, name)
        elif isinstance(found, Missing) and report_missing:
            _report_missing(context, owner, name, found, usage)
        elif isinstance(found, Definition) and context.program.in_engine(found):
            context.use(found, _ROLES.get(usage, Role.READS), name)
            if isinstance(owner, (Class, Instance)) and check_member:
                _check_method_or_value(context, owner, found, usage)


def _check_built_in(context: RuleContext, name: str, owners: Sequence[Value]) -> None:
    """Report a use such as `blocks.items()` where the engine annotates `blocks` as a list."""
    origin = origin_of(owners[0])
    if origin and all(origin_of(owner) and access.lacking_kind(owner, name) for owner in owners):
        kind = access.lacking_kind(owners[0], name)
        detail = f"`{name}` is read from what it annotates as {kind}"
        suppression = context.if_guarded(Guard.ATTRIBUTE, name)
        context.report(Kind.TYPE_CHANGED, origin, detail, name, suppression)


def _check_assignable(context: RuleContext, owner: Instance, name: str) -> None:
    if found := access.read_only(context.program, owner.cls, name):
        member, description = found
        detail = f"it is assigned, but is {description}"
        suppression = context.if_guarded(Guard.ATTRIBUTE)
        if context.suppressions and not suppression:
            suppression = context.suppressions.for_read_only(owner.cls, name)
        context.report(Kind.BECAME_READ_ONLY, member.symbol, detail, name, suppression)


def _report_missing(
    context: RuleContext, owner: Value, name: str, missing: Missing, usage: Usage
) -> None:
    cls = owner.cls if isinstance(owner, Instance) else owner
    is_our_class = isinstance(cls, Class) and not context.program.in_engine(cls)
    # We may add attributes only to our own subclasses. A plugin may add them to any object.
    adds_attribute = usage is Usage.STORED and (is_our_class or not context.strict)
    if usage is Usage.FEATURE_TEST or adds_attribute:
        return
    suppression = late = None
    if suppressions := context.suppressions:
        needed = Guard.ITEM if usage is Usage.KEY else Guard.ATTRIBUTE
        suppression = context.if_guarded(needed, name) or suppressions.for_absent(owner, name)
        late = functools.partial(
            suppressions.for_argument, owner, lambda actual: suppressions.has(actual, name)
        )
    context.report(missing.kind, missing.symbol, missing.detail, name, suppression, late)


def _check_method_or_value(
    context: RuleContext, owner: Class | Instance, member: Definition, usage: Usage
) -> None:
    """Report a method that is read as a value, and a value that is called as a method."""
    suppression = context.if_guarded(Guard.CALL, member.name)
    if isinstance(member, Function) and not member.is_property:
        as_value = usage is Usage.OPERAND or (usage is Usage.PASSED and context.strict)
        if as_value and isinstance(owner, Instance):
            detail = "it is read as a value, but is a method"
            context.report(Kind.BECAME_METHOD, member.symbol, detail, member.name, suppression)
    elif usage is Usage.CALLED and isinstance(member, (Function, Variable)):
        held = union_items(context.inference.member_of(owner, member))
        # If a method that returns a class becomes a property, the call still looks valid.
        # So our own code may call a property only if the property is annotated as a Callable.
        calls_property = context.strict and isinstance(member, Function) and CALLABLE not in held
        if calls_property or not any(_may_be_callable(context.program, value) for value in held):
            detail = "it is called, but is a property or a plain attribute"
            context.report(Kind.BECAME_PROPERTY, member.symbol, detail, member.name, suppression)


def _may_be_callable(program: Program, value: Value) -> bool:
    if isinstance(value, Instance):
        call = program.member(value.cls, "__call__")
        return not isinstance(call, Missing) or call.kind is Kind.DYNAMIC
    never_callable = (CollectionValue, MappingValue, TupleValue, Module)
    return not is_scalar(value) and not isinstance(value, never_callable)
