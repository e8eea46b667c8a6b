"""Describes in a few words how a declaration changed, and what a new member does by default."""

from __future__ import annotations

import re
from collections.abc import Iterator

import libcst as cst

from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.findings import ABSTRACT
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Variable
from ucm_adapt.check.resolve.names.signatures import Parameter, Signature
from ucm_adapt.check.source.outline import Statement
from ucm_adapt.check.source.syntax import normalize

_LONG_TYPES = 80  # Two types of more characters than this are too hard to compare by eye.
_END_OF_SENTENCE = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)\s|\n\s*\n")


def new_parameters(before: Signature, after: Signature) -> tuple[str, ...]:
    """Return the parameters that only `after` has, as in `size`, `strict=False` or `*args`."""
    named = [_with_default(p) for p in after.parameters if not before.get(p.name)]
    star = [f"*{after.star}"] if after.star and not before.star else []
    star_star = [f"**{after.star_star}"] if after.star_star and not before.star_star else []
    return (*named, *star, *star_star)


def kept_parameter_changes(before: Signature, after: Signature) -> Iterator[str]:
    """Describe each change to a parameter that both signatures have."""
    kept = [(old, new) for old in before.parameters if (new := after.get(old.name))]
    by_position = [old.name for old, new in kept if old.by_position and new.by_position]
    if by_position != [p.name for p in after.positional if p.name in by_position]:
        yield "parameters reordered"
    for old, new in kept:
        if old.required != new.required:
            yield f"{new.name} is now {'required' if new.required else 'optional'}"
        elif normalize(old.default) != normalize(new.default):
            yield f"default now {_with_default(new)}"
        if old.by_position and not new.by_position:
            yield f"{new.name} is now keyword-only"
        elif old.by_keyword and not new.by_keyword:
            yield f"{new.name} is now positional-only"
    if retyped := [n.name for o, n in kept if normalize(o.annotation) != normalize(n.annotation)]:
        yield f"another type for {', '.join(retyped)}"


def declaration_changes(before: Definition, after: Definition) -> Iterator[str]:
    """Describe each change to a declaration, except for added and removed parameters."""
    if _kind_of(before) != _kind_of(after):
        yield f"was {_kind_of(before)}, now {_kind_of(after)}"
    elif isinstance(before, Variable) and isinstance(after, Variable):
        types = f"now {_type(after.annotation)}, was {_type(before.annotation)}"
        yield types if len(types) <= _LONG_TYPES else "another annotation"
    elif isinstance(before, Function) and isinstance(after, Function):
        yield from kept_parameter_changes(before.bound_signature, after.bound_signature)
        yield from (f"now @{name}" for name in sorted(after.decorators - before.decorators))
        yield from (f"no longer @{name}" for name in sorted(before.decorators - after.decorators))
        if normalize(before.node.returns) != normalize(returns := after.node.returns):
            yield f"result now {_type(returns.annotation if returns else None)}"


def default(member: Definition) -> str:
    """Describe a member's value, or its body if that is one statement. Else return ""."""
    if isinstance(member, Variable):
        return f"is {_code(member.value)}" if member.value else ""
    if not isinstance(member, Function):
        return ""
    if member.is_abstract:
        return ABSTRACT
    body = member.body[1:] if _docstring(member.body) is not None else member.body
    match [_parsed(statement) for statement in body]:
        case [] | [cst.Pass() | cst.Expr(value=cst.Ellipsis()) | cst.Return(value=None)]:
            return "does nothing"
        case [cst.Return(value=cst.BaseExpression() as value)]:
            return f"returns {_code(value)}"
        case [cst.Raise(exc=cst.BaseExpression() as error)]:
            return f"raises {_code(error.func if isinstance(error, cst.Call) else error)}"
        case [cst.Expr(value=cst.Call(func=function))]:
            return f"calls {_code(function)}"
    return ""


def first_sentence(member: Definition) -> str:
    """Return the first sentence of a docstring. An attribute's is the string that follows it."""
    if isinstance(member, Variable):
        statements = list(member.scope.statements)
        text = _docstring(statements[statements.index(member.statement) + 1 :])
    else:
        text = _docstring(member.statement.body)
    return " ".join(_END_OF_SENTENCE.split((text or "").strip())[0].split())


def _docstring(statements: list[Statement]) -> str | None:
    match [_parsed(statement) for statement in statements[:1]]:
        case [cst.Expr(value=cst.SimpleString() as text)]:
            return text.raw_value
    return None


def _parsed(statement: Statement) -> cst.CSTNode | None:
    """Return the statement's tree, or None if it does not parse: descriptions are optional."""
    try:
        return statement.node
    except SourceError:
        return None


def _kind_of(definition: Definition) -> str:
    if isinstance(definition, Function):
        if definition.is_property:
            return "a property"
        noun = "method" if isinstance(definition.parent, Class) else "function"
        return f"an async {noun}" if definition.is_async else f"a {noun}"
    if isinstance(definition, Variable):
        return "an attribute"
    return "a class" if isinstance(definition, Class) else "a module"


def _with_default(parameter: Parameter) -> str:
    if parameter.required:
        return parameter.name
    return f"{parameter.name}={_code(parameter.default) if parameter.default else '...'}"


def _type(annotation: cst.BaseExpression | None) -> str:
    return _code(annotation) if annotation else "untyped"


class _OneLine(cst.CSTTransformer):
    """Joins an expression into one line, and drops the comments inside its brackets."""

    def leave_ParenthesizedWhitespace(
        self, original_node: cst.ParenthesizedWhitespace, updated_node: cst.ParenthesizedWhitespace
    ) -> cst.SimpleWhitespace:
        return cst.SimpleWhitespace(" ")


def _code(node: cst.BaseExpression) -> str:
    joined = node.visit(_OneLine())
    assert isinstance(joined, cst.CSTNode)
    return cst.Module([]).code_for_node(joined)
