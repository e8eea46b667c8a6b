"""Small questions about libcst expressions."""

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


def dotted(node: cst.CSTNode) -> str | None:
    """The text of `a.b.c`, or None for any other expression."""
    names = []
    while isinstance(node, cst.Attribute):
        names.append(node.attr.value)
        node = node.value
    return ".".join([node.value, *reversed(names)]) if isinstance(node, cst.Name) else None


def string(node: cst.CSTNode) -> str | None:
    value = literal(node)
    return value if isinstance(value, str) else None


def literal(node: cst.CSTNode) -> str | bytes | int | None:
    """The value of a string or an integer."""
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
        value = literal(node.expression)
        return -value if isinstance(value, int) else None
    if not isinstance(node, (cst.SimpleString, cst.ConcatenatedString, cst.Integer)):
        return None
    try:
        return node.evaluated_value
    except (SyntaxError, ValueError) as error:
        raise SourceError(f"a literal is not valid: {error}") from error


def operands(node: cst.CSTNode) -> Iterator[cst.BaseExpression]:
    """The outermost expressions inside a node. `children` would rebuild the node to list them."""
    for name in _fields(type(node)):
        value = getattr(node, name)
        for child in value if isinstance(value, (list, tuple)) else (value,):
            if isinstance(child, cst.BaseExpression):
                yield child
            elif isinstance(child, cst.CSTNode):
                yield from operands(child)


def calls(node: cst.CSTNode) -> Iterator[cst.Call]:
    if isinstance(node, cst.Call):
        yield node
    for operand in operands(node):
        yield from calls(operand)


def meaning(node: object) -> Hashable:
    """Equal for nodes that differ only in comments, spacing, brackets, commas or quotes."""
    if isinstance(node, (cst.SimpleString, cst.ConcatenatedString, cst.FormattedString)):
        runs = itertools.groupby(_pieces(node), key=lambda piece: isinstance(piece, str))
        return tuple("".join(map(str, run)) if is_text else tuple(run) for is_text, run in runs)
    if isinstance(node, cst.CSTNode):
        return (type(node), *(meaning(getattr(node, name)) for name in _fields(type(node))))
    return tuple(map(meaning, node)) if isinstance(node, (list, tuple)) else repr(node)


def _pieces(node: cst.CSTNode) -> Iterator[Hashable]:
    """A string's text and fields, however it is split over lines."""
    if isinstance(node, cst.ConcatenatedString):
        yield from (*_pieces(node.left), *_pieces(node.right))
    elif isinstance(node, cst.FormattedString):
        yield from (piece for part in node.parts for piece in _pieces(part))
    elif isinstance(node, cst.FormattedStringText):
        text = node.value.replace("{{", "{").replace("}}", "}")
        yield re.sub(r"""\\(['"])""", r"\1", text).replace("\\n", "\n")
    elif isinstance(node, cst.SimpleString):
        yield literal(node)
    elif isinstance(node, cst.FormattedStringExpression) and node.equal:
        code = cst.Module([]).code_for_node
        yield "".join(map(code, (node.whitespace_before_expression, node.expression, node.equal)))
        conversion = node.conversion or (None if node.format_spec else "r")
        yield meaning(node.with_changes(equal=None, conversion=conversion))
    else:
        yield meaning(node)


@functools.cache
def _fields(kind: type[cst.CSTNode]) -> list[str]:
    names = (field.name for field in dataclasses.fields(kind))
    return [name for name in names if name not in _PUNCTUATION and "whitespace" not in name]
