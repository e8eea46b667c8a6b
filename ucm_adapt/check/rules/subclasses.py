"""Checks a class that derives from an engine's: its overrides, and what it leaves abstract."""

from __future__ import annotations

from ucm_adapt.check.findings import Kind, Role
from ucm_adapt.check.resolve.names.constructors import constructor
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Variable
from ucm_adapt.check.resolve.names.program import Foreign, Missing
from ucm_adapt.check.resolve.names.signatures import (
    Arguments,
    Signature,
    call_mismatches,
    override_mismatches,
    unaccepted,
)
from ucm_adapt.check.rules.plugins.overrides import Override
from ucm_adapt.check.rules.uses import Audit
from ucm_adapt.check.source.syntax import dotted, operands

# These may differ from the base's, unless the engine constructs the class: see `check_constructor`.
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "__init_subclass__")
_ON_THE_CLASS = {"classmethod", "staticmethod"}


def check_override(audit: Audit, cls: Class, member: Definition) -> Function | None:
    """Check a member of our class against the engine's, and return that if it is a method."""
    program = audit.program
    if not program.engine_base(cls) or member.name in _CONSTRUCTORS or _is_field(member):
        return None
    base = program.member(cls, member.name, inherited=True)
    if isinstance(base, Missing) and audit.strict and not member.name.startswith("_"):
        # The engine stops calling a hook that it renames or drops, and nothing fails.
        if base.kind is Kind.DYNAMIC:
            audit.report(base.kind, base.symbol, base.detail)
        else:
            audit.report(
                Kind.HOOK_GONE, base.symbol, "we override it, but the base has no such member"
            )
    if not isinstance(base, Definition) or not program.in_engine(base):
        return None
    audit.use(base, Role.OVERRIDES)
    ours_is_method, base_is_method = _is_method(member), _is_method(base)
    if base_is_method and isinstance(member, Function) and not ours_is_method:
        audit.report(Kind.BECAME_METHOD, base.symbol, "a property overrides a method")
    elif base_is_method and isinstance(member, Variable) and audit.strict:
        audit.report(Kind.BECAME_METHOD, base.symbol, "a value overrides a method")
    elif ours_is_method and not base_is_method:
        excuse = "it may hold a function" if isinstance(base, Variable) else None
        audit.report(Kind.BECAME_PROPERTY, base.symbol, "a method overrides a value", excuse=excuse)
    elif ours_is_method and isinstance(member, Function) and isinstance(base, Function):
        if program.member(cls, base.name) is base:
            audit.not_bypassed(base, member.name)
        _check_signature(audit, cls, member, base)
        return base
    return None


def check_abstract_methods(audit: Audit, cls: Class) -> None:
    program = audit.program
    enforced = any(
        ancestor == Foreign("abc.ABC") or (isinstance(ancestor, Class) and ancestor.node.keywords)
        for ancestor in program.ancestry(cls)
    )
    excuse = None if enforced else "the base is no ABC, so this fails only if it is called"
    for base in filter(program.in_engine, program.classes(cls)):
        for method in base.methods():
            if method.is_abstract and program.member(cls, method.name) is method:
                detail = f"{cls.name} does not implement it"
                reason = excuse or _excuse_for_static(audit, cls, method)
                audit.report(Kind.NEW_ABSTRACT_METHOD, method.symbol, detail, excuse=reason)


def check_constructor(audit: Audit, cls: Class) -> None:
    """For a class that its own package never constructs, so that only the engine can."""
    base = audit.program.engine_base(cls)
    own, inherited = constructor(audit.program, cls), base and constructor(audit.program, base)
    if not (own and inherited) or audit.program.in_engine(own[0]):
        return
    ours, (definition, theirs) = own[1], inherited
    if any(override_mismatches(ours, theirs)) or _lacks_any(ours, theirs):
        for site in audit.callers.constructions(cls):
            for _, detail in call_mismatches(Arguments.of(site.node), ours):
                detail = f"{site.where} constructs {cls.name}, which {detail}"
                audit.report(Kind.OVERRIDE_MISMATCH, definition.symbol, detail)
                return


def is_meant_to_be_abstract(cls: Class) -> bool:
    bases = {(dotted(base.value) or "").rpartition(".")[2] for base in cls.node.bases}
    return bool(bases & {"ABC", "Protocol"}) or any(m.is_abstract for m in cls.methods())


def _excuse_for_static(audit: Audit, cls: Class, method: Function) -> str | None:
    """A class of static methods is never instantiated, so it may lack those that nobody calls."""
    if audit.strict or not method.decorators & _ON_THE_CLASS or cls in audit.instantiated:
        return None
    sibling = audit.search.subclass_without(method)
    return f"the engine's own {sibling.name} does without it" if sibling else None


def _check_signature(audit: Audit, cls: Class, method: Function, base: Function) -> None:
    if method.is_async != base.is_async:
        kind = Kind.BECAME_ASYNC if base.is_async else Kind.BECAME_SYNC
        audit.report(kind, base.symbol, "only one of the base and the override is async")
    if base.decorators & _ON_THE_CLASS and not method.decorators & _ON_THE_CLASS:
        detail = "the base can be called on the class, and the override cannot"
        audit.report(Kind.OVERRIDE_MISMATCH, base.symbol, detail, excuse="it may never be")
    ours, theirs = method.bound_signature, base.bound_signature
    mismatches = list(override_mismatches(ours, theirs))
    suspect = mismatches or _lacks_any(ours, theirs)
    refused = audit.callers.refused(cls, ours, base) if suspect else None
    unreached = None
    if (mismatches or refused) and not audit.strict:
        unreached = Override(audit.inference, audit.search, cls, method, base).excuse()
    for kind, detail in mismatches:
        harmless = kind is Kind.PARAMETER_RENAMED and not refused
        excuse = "the engine passes it by position" if harmless else unreached
        audit.report(kind, base.symbol, detail, excuse=excuse)
    if refused and not mismatches:
        detail = f"{refused}; the override takes {ours}"
        audit.report(Kind.OVERRIDE_MISMATCH, base.symbol, detail, excuse=unreached)


def _lacks_any(ours: Signature, theirs: Signature) -> bool:
    shorter = len(ours.positional) < len(theirs.positional) and not ours.star
    return bool(shorter or unaccepted(ours, theirs) or (theirs.star_star and not ours.star_star))


def _is_method(member: Definition) -> bool:
    return isinstance(member, Function) and not member.is_property


def _is_field(member: Definition) -> bool:
    """An annotated name declares data of our own, unless it is a ClassVar."""
    if not isinstance(member, Variable) or member.annotation is None:
        return False
    parts = (member.annotation, *operands(member.annotation))
    return not any((dotted(part) or "").endswith("ClassVar") for part in parts)
