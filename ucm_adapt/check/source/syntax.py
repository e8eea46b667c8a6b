"""Functions that read names, literals and subexpressions from libcst nodes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections.abc import Hashable, Iterator

import libcst as cst

from ucm_adapt.check.errors import SourceError

_PUNCTUATION = {"lpar", "rpar", "lbrace", "rbrace", "lbracket", "rbracket", "comma", "semicolon"}
_PUNCTUATION |= {"leading_lines", "lines_after_decorators", "start", "end"}


def dotted_name(node: cst.CSTNode) -> str | None:
    """Return the text of a name such as `a.b.c`, or None for any other expression."""
    names = []
    while isinstance(node, cst.Attribute):
        names.append(node.attr.value)
        node = node.value
    return ".".join([node.value, *reversed(names)]) if isinstance(node, cst.Name) else None


def string_value(node: cst.CSTNode) -> str | None:
    """Return the value of a string literal, or None for any other expression."""
    value = literal_value(node)
    return value if isinstance(value, str) else None


def literal_value(node: cst.CSTNode) -> str | bytes | int | None:
    """Return the value of a string, bytes or integer literal, or else None."""
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
        value = literal_value(node.expression)
        return -value if isinstance(value, int) else None
    if not isinstance(node, (cst.SimpleString, cst.ConcatenatedString, cst.Integer)):
        return None
    try:
        return node.evaluated_value
    except (SyntaxError, ValueError) as error:
        raise SourceError(f"a literal is not valid: {error}") from error


def child_expressions(node: cst.CSTNode) -> Iterator[cst.BaseExpression]:
    """Yield the outermost expressions inside a node.

    libcst's own `children` is slower, because it rebuilds the node in order to list them.
    """
    for name in _fields(type(node)):
        value = getattr(node, name)
        for child in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(child, cst.BaseExpression):
                yield child
            elif isinstance(child, cst.CSTNode):
                yield from child_expressions(child)


def calls(node: cst.CSTNode) -> Iterator[cst.Call]:
    """Yield every call in a node, from the outside in."""
    if isinstance(node, cst.Call):
        yield node
    for operand in child_expressions(node):
        yield from calls(operand)


def normalize(node: object) -> Hashable:
    """Return a key that ignores comments, spacing, brackets, trailing commas and quote style."""
    if isinstance(node, (cst.SimpleString, cst.ConcatenatedString, cst.FormattedString)):
        runs = itertools.groupby(_pieces(node), key=lambda piece: isinstance(piece, str))
        return tuple("".join(map(str, run)) if is_text else tuple(run) for is_text, run in runs)
    if isinstance(node, cst.CSTNode):
        return (type(node), *(normalize(getattr(node, name)) for name in _fields(type(node))))
    return tuple(map(normalize, node)) if isinstance(node, (list, tuple)) else repr(node)


def _pieces(node: cst.CSTNode) -> Iterator[Hashable]:
    """Yield a string's text and f-string fields, whichever way it is split into literals."""
    if isinstance(node, cst.ConcatenatedString):
        yield from (*_pieces(node.left), *_pieces(node.right))
    elif isinstance(node, cst.FormattedString):
        yield from (piece for part in node.parts for piece in _pieces(part))
    elif isinstance(node, cst.FormattedStringText):
        text = node.value.replace("{{", "{").replace("}}", "}")
        yield re.sub(r"""\\(['"])""", r"\1", text).replace("\\n", "\n")
    elif isinstance(node, cst.SimpleString):
        yield literal_value(node)
    elif isinstance(node, cst.FormattedStringExpression) and node.equal:
        code = cst.Module([]).code_for_node
        yield "".join(map(code, (node.whitespace_before_expression, node.expression, node.equal)))
        conversion = node.conversion or (None if node.format_spec else "r")
        yield normalize(node.with_changes(equal=None, conversion=conversion))
    else:
        yield normalize(node)


@functools.cache
def _fields(kind: type[cst.CSTNode]) -> list[str]:
    names = (field.name for field in dataclasses.fields(kind))
    return [name for name in names if name not in _PUNCTUATION and "whitespace" not in name]
