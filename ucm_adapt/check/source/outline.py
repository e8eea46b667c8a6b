"""Cuts a source file into a tree of statements, each parsed by libcst only when it is asked for.

A check needs a few lines from each of some dozens of very long files. Finding where statements
end takes only strings, brackets and indentation, and is many times faster than parsing them.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import libcst as cst

from ucm_adapt.check import limits
from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.source.tokens import is_deeper, string_end, tokens

_TOKEN = re.compile(r"""[\n'"()\[\]{};]|\#[^\n]*|\\\n|[-+*/%&|^@<>=!:]?=|:""")
_START = re.compile(r"([ \t\f]*)(?=[^ \t\f\n#])")
_LATER_START = re.compile(rf"\n{_START.pattern}")
_KEYWORD = re.compile(
    r"@|(?:async\s+)?(def|class|if|elif|else|for|while|try|except|finally|with|match|case"
    r"|import|from|type|return|raise|continue|break)\b"
)
_COMPOUND = {"def", "class", "if", "elif", "else", "for", "while", "try", "except", "finally"}
_COMPOUND |= {"with", "match", "case"}
_LONGEST_QUOTATION = 100

# A ValueError is for text that is no valid Unicode, or for another kind of node than was expected.
PARSE_ERRORS = (cst.ParserSyntaxError, cst.CSTValidationError, ValueError, EOFError)


@dataclass(eq=False)
class Statement:
    """A simple statement, or the header of a compound one with the statements beneath it."""

    path: str
    line: int
    text: str
    keyword: str  # empty for expressions and assignments
    targets: str  # what precedes the last `=`, or an annotation's colon
    body: list[Statement] = field(default_factory=list)
    decorators: list[Statement] = field(default_factory=list)

    @property
    def node(self) -> cst.CSTNode:
        """The statement's syntax tree. A compound statement comes with an empty body."""
        if isinstance(self._parsed, str):
            raise SourceError(self._parsed)
        return self._parsed

    @functools.cached_property
    def _parsed(self) -> cst.CSTNode | str:
        """The tree, or why there is none: a failure can cost as much, so it is kept as well."""
        try:
            refuse_excess(self.text, f"{self.path}:{self.line}")
            return self._parse()
        except SourceError as error:
            return str(error)
        except PARSE_ERRORS:
            summary = self.text.partition("\n")[0][:_LONGEST_QUOTATION]
            return f"{self.path}:{self.line}: cannot parse `{summary}`"

    def contains(self, code: str) -> bool:
        """Whether `code` is here as whole tokens, and not only in a string or a comment."""
        return code in self.text and _spaced(code) in self._tokens

    @functools.cached_property
    def _tokens(self) -> str:
        return _spaced(self.text)

    def line_of(self, word: str) -> int:
        found = re.search(rf"\b{re.escape(word)}\b", self.text)
        return self.line + (self.text.count("\n", 0, found.start()) if found else 0)

    def walk(self) -> Iterator[Statement]:
        yield from self.decorators
        yield self
        for child in self.body:
            yield from child.walk()

    def _parse(self) -> cst.CSTNode:
        # A clause does not parse without the statement that it continues.
        match self.keyword:
            case "@":
                return cst.parse_expression(f"({self.text[1:]}\n)")
            case "else" | "try" | "finally":
                return cst.Pass()
            case "elif":
                return cst.parse_statement(f"{self.text[2:]} pass")
            case "except":
                whole = cst.parse_statement(f"try: pass\n{self.text} pass")
                assert isinstance(whole, (cst.Try, cst.TryStar))
                return whole.handlers[0]
            case "match":
                return cst.parse_statement(f"{self.text}\n case _: pass")
            case "case":
                whole = cst.parse_statement(f"match _:\n {self.text} pass")
                return cst.ensure_type(whole, cst.Match).cases[0]
            case keyword if keyword in _COMPOUND:
                return cst.parse_statement(f"{self.text} pass")
        return cst.ensure_type(cst.parse_statement(self.text), cst.SimpleStatementLine).body[0]


def _spaced(code: str) -> str:
    """Its tokens between spaces, without comments: `a.b()  # c` gives ` a . b ( ) `."""
    return "".join(f" {token}" for token in tokens(code) if not token.startswith("#")) + " "


def refuse_excess(code: str, where: str) -> None:
    """Comes before any parsing, since libcst's parser crashes the process on a deep tree."""
    most = limits.STATEMENT_TOKENS
    if len(code) > most and any(itertools.islice(tokens(code), most, None)):
        raise _past_limit(where, most, "tokens in one statement")
    if is_deeper(code, limits.EXPRESSION_DEPTH):
        raise _past_limit(where, limits.EXPRESSION_DEPTH, "levels of brackets and operators")


@functools.lru_cache(maxsize=1024)
def outline(path: str, source: str) -> list[Statement]:
    """The file's top-level statements."""
    top: list[Statement] = []
    blocks: list[tuple[int, list[Statement]]] = [(-1, top)]
    decorators: list[Statement] = []
    for count, (indent, statement) in enumerate(_statements(path, source)):
        if count == limits.FILE_STATEMENTS:
            raise _past_limit(path, limits.FILE_STATEMENTS, "statements")
        while indent <= blocks[-1][0]:
            blocks.pop()
        if statement.keyword == "@":
            decorators.append(statement)
            continue
        statement.decorators, decorators = decorators, []
        blocks[-1][1].append(statement)
        if statement.keyword in _COMPOUND:
            blocks.append((indent, statement.body))
            if len(blocks) > limits.BLOCK_DEPTH + 1:
                raise _past_limit(f"{path}:{statement.line}", limits.BLOCK_DEPTH, "nested blocks")
    return top


def _past_limit(where: str, limit: int, what: str) -> SourceError:
    return SourceError(f"{where}: it has over {limit:,} {what}, the limit")


def _statements(path: str, source: str) -> Iterator[tuple[int, Statement]]:
    position = counted = indent = 0
    line, begins_line = 1, True
    while gap := _START.match(source, position) or _LATER_START.search(source, position):
        start = gap.end()
        if begins_line or "\n" in gap[0]:
            indent = len(gap[1].rpartition("\f")[2].expandtabs())
        line += source.count("\n", counted, start)
        counted = start
        word = _KEYWORD.match(source, start)
        keyword = (word[1] or "@") if word else ""
        try:
            position, targets_end = _statement_end(source, start, keyword in _COMPOUND)
            if keyword in ("match", "case") and not _opens_block(source, keyword, start, position):
                keyword = ""
                position, targets_end = _statement_end(source, start, header=False)
        except EOFError:
            raise SourceError(f"{path}:{line}: a bracket or string is never closed") from None
        except RecursionError:
            raise SourceError(f"{path}:{line}: its f-strings are nested too deeply") from None
        text = source[start:position].removesuffix(";").rstrip()
        yield indent, Statement(path, line, text, keyword, source[start:targets_end])
        begins_line = source[position - 1] == "\n"
        if keyword in _COMPOUND:
            indent += 1  # for a body on the header's own line


def _opens_block(source: str, keyword: str, start: int, end: int) -> bool:
    """`match` and `case` are also ordinary names, as in `match = …` or `case: int`."""
    rest = source[start + len(keyword) : end].strip()
    return rest.endswith(":") and (rest[0] not in ":=.," or rest.startswith("..."))


def _statement_end(source: str, position: int, header: bool) -> tuple[int, int]:
    """Where the statement or header at `position` ends, and where its targets do."""
    depth, targets_end, annotated = 0, position, False
    start = position
    while found := _TOKEN.search(source, position):
        token, position = found[0], found.end()
        if token in "([{":
            depth += 1
        elif token in ")]}":
            depth -= 1
        elif token in "'\"":
            position = string_end(source, found.start())
        elif depth:
            continue
        elif token in "\n;" or (header and token == ":"):
            return position, targets_end
        elif token == "=" and not annotated:
            targets_end = found.start()
        elif token == ":" and targets_end == start:
            targets_end, annotated = found.start(), True
    if depth:
        raise EOFError
    return len(source), targets_end
