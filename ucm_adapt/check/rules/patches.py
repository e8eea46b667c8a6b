"""The rules for a `@patch` function, which must fit the engine function that it wraps."""

from __future__ import annotations

import re

import libcst as cst

from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.findings import Kind, Role
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Module, Variable
from ucm_adapt.check.resolve.names.program import Missing, Program, Resolution, is_our_function
from ucm_adapt.check.rules.context import RuleContext
from ucm_adapt.check.source.outline import Statement
from ucm_adapt.check.source.syntax import string_value

_DECORATOR = "ucm_adapt.compat.patch:patch"


def declared_target(program: Program, function: Function) -> tuple[Statement, str] | None:
    """Return a function's `@patch` decorator and the target that it names, if it has one."""
    assert function.parent
    for decorator in function.statement.decorators:
        node = decorator.node
        if not isinstance(node, cst.Call):
            continue
        if is_our_function(program.resolve_expression(function.parent, node.func), _DECORATOR):
            target = _constant(program, function, node.args[0].value) if node.args else None
            if target is None or ":" not in target:
                raise SourceError(
                    f"{decorator.path}:{decorator.line}: a patch's target must be a constant "
                    'such as "package.module:Class.method"'
                )
            return decorator, target
    return None


def check_patch(
    context: RuleContext, patch: Function, decorator: Statement, target: str
) -> Function | None:
    """Check a patch against its target, and return the target if it is still a function."""
    context.statement = decorator
    found = _resolve(context, target)
    if isinstance(found, Missing):
        context.report(found.kind, found.symbol, found.detail)
        return None
    if not isinstance(found, Definition):
        context.report(Kind.DYNAMIC, target, "it is defined outside the engine's sources")
        return None
    context.use(found, Role.WRAPS)
    if not isinstance(found, Function) or found.is_property:
        context.report(Kind.BECAME_PROPERTY, found.symbol, "it is patched, but is no function")
        return None
    context.check_not_alias(found, re.split("[.:]", target)[-1])
    context.statement = patch.statement
    if found.is_async != patch.is_async:
        kind = Kind.BECAME_ASYNC if found.is_async else Kind.BECAME_SYNC
        context.report(kind, found.symbol, "only one of the target and the patch is async")
    for name in patch.signature.names[1:]:
        context.require_parameter(found, name)
    return found


def _resolve(context: RuleContext, target: str) -> Resolution | None:
    """Resolve `package.module:Class.method`, and add each step to the contract."""
    module, _, path = target.partition(":")
    found: Resolution | None = context.program.module(module)
    for name in path.split("."):
        if isinstance(found, Module):
            context.use(found, Role.NAMES)
            found = context.program.export(found, name)
        elif isinstance(found, Class):
            context.use(found, Role.NAMES)
            found = context.program.member(found, name, static=True)
        elif not isinstance(found, Missing):
            return None
    return found


def _constant(program: Program, function: Function, node: cst.CSTNode) -> str | None:
    """Return the value of a string that is a literal or is built from the module's constants."""
    program.budget.spend()
    if isinstance(node, cst.FormattedStringText):
        return node.value
    parts: list[cst.CSTNode]
    if isinstance(node, cst.FormattedString):
        parts = list(node.parts)
    elif isinstance(node, (cst.BinaryOperation, cst.ConcatenatedString)):
        parts = [node.left, node.right]
    elif isinstance(node, cst.FormattedStringExpression):
        parts = [node.expression]
    elif isinstance(node, cst.Name):
        found = program.resolve(function.module, node.value)
        parts = [found.value] if isinstance(found, Variable) and found.value else []
    else:
        return string_value(node)
    texts = [_constant(program, function, part) for part in parts]
    return "".join(filter(None, texts)) if texts and None not in texts else None
