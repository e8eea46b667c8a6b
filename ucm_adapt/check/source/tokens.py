"""A small tokenizer, which finds where strings end and measures code before libcst parses it."""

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
    """Return the position after the string whose opening quote is at `start`.

    The expressions in an f-string's braces are appended to `fields`. EOFError is raised if the
    string never ends.
    """
    quote = next(quote for quote in _QUOTES if source.startswith(quote, start))
    formatted = _FORMAT_PREFIX.search(source, max(start - 2, 0), start)
    pattern = (_FORMAT_TOKEN if formatted else _PLAIN_TOKEN)[quote]
    position = start + len(quote)
    while found := pattern.search(source, position):
        if found[0] == quote:
            return found.end()
        position = found.end()
        if found[0] == "{":
            position = _field_end(source, position, fields)
    raise EOFError


def _field_end(source: str, position: int, fields: list[str] | None) -> int:
    """Return the position after an f-string's `{field}`, which may itself contain strings."""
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
    """Yield each word, comment, punctuation mark and line end.

    A string yields only its opening quote, and then each f-string field inside braces. So `f"a
    {b}"` gives `f`, `"`, `{`, `,`, `b` and `}`.
    """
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
    """The depth of the syntax tree inside one pair of brackets. Each comma starts a new branch."""

    clauses: int = 0  # This counts `lambda` and `for`, which keep nesting across commas.
    chain: int = 0
    inner: int = 0
    deepest: int = 0

    @property
    def depth(self) -> int:
        return max(self.deepest, self.clauses + self.chain + self.inner)


def is_deeper(code: str, limit: int) -> bool:
    """Return whether the syntax tree of `code` may have more than `limit` levels.

    Each operator in a chain adds a level, so `a.b.c` has two.
    """
    if len(code) <= limit:
        return False
    brackets = [_Bracket()]
    for token in tokens(code):
        current = brackets[-1]
        if token in "([{":
            current.chain += 1
            brackets.append(_Bracket())
        elif token in ")]}" and len(brackets) > 1:
            inner, current = brackets.pop(), brackets[-1]
            current.inner = max(current.inner, inner.depth)
        elif token == ",":
            current.deepest, current.chain, current.inner = current.depth, 0, 0
        elif token in ("lambda", "for"):
            current.clauses += 1
        elif token in _NESTING_WORDS or not (token[0].isalnum() or token[0] in "_#\n"):
            current.chain += 1
        if len(brackets) > limit or current.depth > limit:
            return True
    return False
