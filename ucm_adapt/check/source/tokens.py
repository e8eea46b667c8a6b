"""Finds where strings end, and measures code without parsing it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

_FORMAT_PREFIX = re.compile(r"(?<!\w)(?:r?[ft]|[ft]r)\Z", re.IGNORECASE)
_FIELD_TOKEN = re.compile(r"""['"()\[\]{}:]|\#[^\n]*""")
_QUOTES = ('"""', "'''", '"', "'")
_PLAIN_TOKEN = {quote: re.compile(rf"\\.|{quote}", re.DOTALL) for quote in _QUOTES}
_FORMAT_TOKEN = {quote: re.compile(r"\\[^{}]|\{\{?|" + quote) for quote in _QUOTES}
_TOKEN = re.compile(r"\#[^\n]*|\w+|\S|\n")
_NESTING_WORDS = {"and", "await", "else", "not", "or", "yield"}


def string_end(source: str, start: int, fields: list[str] | None = None) -> int:
    """Raises EOFError if it never ends. `fields` collects an f-string's `{field}`s."""
    quote = next(quote for quote in _QUOTES if source.startswith(quote, start))
    formatted = _FORMAT_PREFIX.search(source, max(start - 2, 0), start)
    marks = (_FORMAT_TOKEN if formatted else _PLAIN_TOKEN)[quote]
    position = start + len(quote)
    while found := marks.search(source, position):
        if found[0] == quote:
            return found.end()
        position = found.end()
        if found[0] == "{":
            position = _field_end(source, position, fields)
    raise EOFError


def _field_end(source: str, position: int, fields: list[str] | None) -> int:
    """The end of an f-string's `{field}`, which may hold any quote since Python 3.12."""
    start, depth, in_format = position, 0, False
    while found := _FIELD_TOKEN.search(source, position):
        token, position = found[0][0], found.end()
        if token in "}:" and not (depth or in_format) and fields is not None:
            fields.append(source[start : found.start()])
        if token == "}" and not depth:
            return position
        if in_format:
            position = _field_end(source, position, fields) if token == "{" else found.start() + 1
        elif token in "([{":
            depth += 1
        elif token in ")]}":
            depth -= 1
        elif token in "'\"":
            position = string_end(source, found.start())
        elif token == ":" and not depth:
            in_format = True
    raise EOFError


def tokens(code: str) -> Iterator[str]:
    """Each word, comment, sign and line end. A string is a quote, then its fields in braces."""
    position = 0
    while found := _TOKEN.search(code, position):
        token, position = found[0], found.end()
        yield token
        if token in "'\"":
            fields: list[str] = []
            position = string_end(code, found.start(), fields)
            for field in fields:
                yield from "{,"
                yield from tokens(field)
                yield "}"


@dataclass
class _Bracket:
    """The levels inside one pair of brackets. A comma starts another branch of the tree."""

    clauses: int = 0  # `lambda` and `for`, which nest across their commas
    chain: int = 0
    inner: int = 0
    deepest: int = 0

    @property
    def depth(self) -> int:
        return max(self.deepest, self.clauses + self.chain + self.inner)


def is_deeper(code: str, limit: int) -> bool:
    """Whether its syntax tree may have more levels. Each operator in a chain is one."""
    if len(code) <= limit:
        return False
    brackets = [_Bracket()]
    for token in tokens(code):
        here = brackets[-1]
        if token in "([{":
            here.chain += 1
            brackets.append(_Bracket())
        elif token in ")]}" and len(brackets) > 1:
            inner, here = brackets.pop(), brackets[-1]
            here.inner = max(here.inner, inner.depth)
        elif token == ",":
            here.deepest, here.chain, here.inner = here.depth, 0, 0
        elif token in ("lambda", "for"):
            here.clauses += 1
        elif token in _NESTING_WORDS or not (token[0].isalnum() or token[0] in "_#\n"):
            here.chain += 1
        if len(brackets) > limit or here.depth > limit:
            return True
    return False
