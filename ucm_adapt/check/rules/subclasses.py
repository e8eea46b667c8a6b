"""The rules for a subclass of an engine class: its overrides, abstract methods and constructor."""

from __future__ import annotations

from ucm_adapt.check.findings import Kind, Role
from ucm_adapt.check.resolve.names.constructors import constructor
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Variable
from ucm_adapt.check.resolve.names.program import External, Missing
from ucm_adapt.check.resolve.names.signatures import (
    Arguments,
    Signature,
    call_mismatches,
    override_mismatches,
    unaccepted,
)
from ucm_adapt.check.rules.context import RuleContext
from ucm_adapt.check.rules.plugins.overrides import OverrideCalls
from ucm_adapt.check.source.syntax import child_expressions, dotted_name

# These methods may differ from the base's, unless the engine constructs the class, which
# `check_constructor` covers.
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "__init_subclass__")
_CLASS_LEVEL_DECORATORS = {"classmethod", "staticmethod"}


def check_override(context: RuleContext, cls: Class, member: Definition) -> Function | None:
    """Check a member of our class against the engine's member of the same name.

    Return the engine's member if both are methods.
    """
    program = context.program
    if not program.engine_base(cls) or member.name in _CONSTRUCTORS or _is_field(member):
        return None
    base = program.member(cls, member.name, inherited=True)
    if isinstance(base, Missing) and context.strict and not member.name.startswith("_"):
        # If the engine renames or drops a hook, it stops calling our override without any error.
        if base.kind is Kind.DYNAMIC:
            context.report(base.kind, base.symbol, base.detail)
        else:
            context.report(
                Kind.HOOK_GONE, base.symbol, "we override it, but the base has no such member"
            )
    if not isinstance(base, Definition) or not program.in_engine(base):
        return None
    context.use(base, Role.OVERRIDES)
    ours_is_method, base_is_method = _is_method(member), _is_method(base)
    if base_is_method and isinstance(member, Function) and not ours_is_method:
        context.report(Kind.BECAME_METHOD, base.symbol, "a property overrides a method")
    elif base_is_method and isinstance(member, Variable) and context.strict:
        context.report(Kind.BECAME_METHOD, base.symbol, "a value overrides a method")
    elif ours_is_method and not base_is_method:
        suppression = "it may hold a function" if isinstance(base, Variable) else None
        context.report(
            Kind.BECAME_PROPERTY, base.symbol, "a method overrides a value", suppression=suppression
        )
    elif ours_is_method and isinstance(member, Function) and isinstance(base, Function):
        if program.member(cls, base.name) is base:
            context.check_not_alias(base, member.name)
        _check_signature(context, cls, member, base)
        return base
    return None


def check_abstract_methods(context: RuleContext, cls: Class) -> None:
    """Report each abstract method of an engine base that `cls` does not implement."""
    program = context.program
    enforced = any(
        ancestor == External("abc.ABC") or (isinstance(ancestor, Class) and ancestor.node.keywords)
        for ancestor in program.mro(cls)
    )
    suppression = None if enforced else "the base is no ABC, so this fails only if it is called"
    for base in filter(program.in_engine, program.mro_classes(cls)):
        for method in base.methods():
            if method.is_abstract and program.member(cls, method.name) is method:
                detail = f"{cls.name} does not implement it"
                reason = suppression or _suppression_for_static(context, cls, method)
                context.report(Kind.NEW_ABSTRACT_METHOD, method.symbol, detail, suppression=reason)


def check_constructor(context: RuleContext, cls: Class) -> None:
    """Check the constructor of a class that only the engine instantiates against its calls."""
    base = context.program.engine_base(cls)
    own, inherited = constructor(context.program, cls), base and constructor(context.program, base)
    if not (own and inherited) or context.program.in_engine(own[0]):
        return
    ours, (definition, theirs) = own[1], inherited
    if any(override_mismatches(ours, theirs)) or _lacks_any(ours, theirs):
        for site in context.callers.constructions(cls):
            for _, detail in call_mismatches(Arguments.of(site.node), ours):
                detail = f"{site.where} constructs {cls.name}, which {detail}"
                context.report(Kind.OVERRIDE_MISMATCH, definition.symbol, detail)
                return


def is_meant_to_be_abstract(cls: Class) -> bool:
    bases = {(dotted_name(base.value) or "").rpartition(".")[2] for base in cls.node.bases}
    return bool(bases & {"ABC", "Protocol"}) or any(m.is_abstract for m in cls.methods())


def _suppression_for_static(context: RuleContext, cls: Class, method: Function) -> str | None:
    """Suppress a plugin's missing static method if an engine subclass omits it too.

    A class of static methods is never instantiated, so Python does not enforce abstract methods on
    it.
    """
    if (
        context.strict
        or not method.decorators & _CLASS_LEVEL_DECORATORS
        or cls in context.instantiated
    ):
        return None
    sibling = context.search.subclass_without(method)
    return f"the engine's own {sibling.name} does without it" if sibling else None


def _check_signature(context: RuleContext, cls: Class, method: Function, base: Function) -> None:
    if method.is_async != base.is_async:
        kind = Kind.BECAME_ASYNC if base.is_async else Kind.BECAME_SYNC
        context.report(kind, base.symbol, "only one of the base and the override is async")
    if (
        base.decorators & _CLASS_LEVEL_DECORATORS
        and not method.decorators & _CLASS_LEVEL_DECORATORS
    ):
        detail = "the base can be called on the class, and the override cannot"
        context.report(Kind.OVERRIDE_MISMATCH, base.symbol, detail, suppression="it may never be")
    ours, theirs = method.bound_signature, base.bound_signature
    mismatches = list(override_mismatches(ours, theirs))
    may_differ = mismatches or _lacks_any(ours, theirs)
    rejected_call = context.callers.rejected_call(cls, ours, base) if may_differ else None
    unreachable = None
    if (mismatches or rejected_call) and not context.strict:
        unreachable = OverrideCalls(
            context.inference, context.search, cls, method, base
        ).suppression()
    for kind, detail in mismatches:
        harmless = kind is Kind.PARAMETER_RENAMED and not rejected_call
        suppression = "the engine passes it by position" if harmless else unreachable
        context.report(kind, base.symbol, detail, suppression=suppression)
    if rejected_call and not mismatches:
        detail = f"{rejected_call}; the override takes {ours}"
        context.report(Kind.OVERRIDE_MISMATCH, base.symbol, detail, suppression=unreachable)


def _lacks_any(ours: Signature, theirs: Signature) -> bool:
    """Return whether the base accepts some call that the override does not."""
    shorter = len(ours.positional) < len(theirs.positional) and not ours.star
    return bool(shorter or unaccepted(ours, theirs) or (theirs.star_star and not ours.star_star))


def _is_method(member: Definition) -> bool:
    return isinstance(member, Function) and not member.is_property


def _is_field(member: Definition) -> bool:
    """Return whether the member is an annotated field, which is data and overrides nothing."""
    if not isinstance(member, Variable) or member.annotation is None:
        return False
    parts = (member.annotation, *child_expressions(member.annotation))
    return not any((dotted_name(part) or "").endswith("ClassVar") for part in parts)
