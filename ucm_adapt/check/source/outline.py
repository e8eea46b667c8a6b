"""Cuts a source file into a tree of statements, and parses each with libcst only on demand.

A check opens about 200 files, but needs only a few statements from each, and libcst is far too slow
to parse them whole. To find where statements end takes only strings, brackets and indentation, so a
few regular expressions do it.

The standard library's `ast` could find the statements too, but it is the worse choice:

- It is slower: it takes about 1.4 times as long on the files that a check opens.
- It accepts only the running interpreter's grammar, whereas an engine or a plugin may be written
  for a newer Python.
- One bad statement makes it reject the whole file. Here that statement fails only if the check
  needs it.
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
_MAX_QUOTED_CHARACTERS = 100

# libcst raises ValueError for text that is not valid Unicode, and for a node of an unexpected type.
PARSE_ERRORS = (cst.ParserSyntaxError, cst.CSTValidationError, ValueError, EOFError)


@dataclass(eq=False)
class Statement:
    """A simple statement, or the header of a compound statement with the statements under it.

    Each clause, such as `elif` or `except`, is a statement of its own that follows its `if` or
    `try`.
    """

    path: str
    line: int
    text: str
    keyword: str  # The keyword is empty for expressions and assignments.
    targets: str  # This is the text before the last `=`, or before an annotation's colon.
    body: list[Statement] = field(default_factory=list)
    decorators: list[Statement] = field(default_factory=list)

    @property
    def node(self) -> cst.CSTNode:
        """The statement's libcst tree. A compound statement has `pass` in place of its body."""
        if isinstance(self._parsed, str):
            raise SourceError(self._parsed)
        return self._parsed

    @functools.cached_property
    def _parsed(self) -> cst.CSTNode | str:
        """The tree, or an error message. Both are cached, since a failed parse is as slow."""
        try:
            enforce_statement_limits(self.text, f"{self.path}:{self.line}")
            return self._parse()
        except SourceError as error:
            return str(error)
        except PARSE_ERRORS:
            summary = self.text.partition("\n")[0][:_MAX_QUOTED_CHARACTERS]
            return f"{self.path}:{self.line}: cannot parse `{summary}`"

    def contains(self, code: str) -> bool:
        """Return whether `code` occurs as whole tokens, outside strings and comments."""
        return code in self.text and _spaced(code) in self._tokens

    @functools.cached_property
    def _tokens(self) -> str:
        return _spaced(self.text)

    def line_of(self, word: str) -> int:
        """Return the line on which `word` first occurs, or else the statement's first line."""
        found = re.search(rf"\b{re.escape(word)}\b", self.text)
        return self.line + (self.text.count("\n", 0, found.start()) if found else 0)

    def walk(self) -> Iterator[Statement]:
        """Yield the decorators, the statement, and everything under it, in source order."""
        yield from self.decorators
        yield self
        for child in self.body:
            yield from child.walk()

    def _parse(self) -> cst.CSTNode:
        # A clause does not parse on its own, so it is put into a complete statement.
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
    """Put spaces around the tokens and drop comments: `a.b() # c` gives ` a . b ( ) `."""
    return "".join(f" {token}" for token in tokens(code) if not token.startswith("#")) + " "


def enforce_statement_limits(code: str, where: str) -> None:
    """Raise SourceError for code that is too long or too deeply nested.

    This must precede any parsing, because libcst's parser crashes the process on a deep tree.
    """
    limit = limits.STATEMENT_TOKENS
    if len(code) > limit and any(itertools.islice(tokens(code), limit, None)):
        raise _limit_error(where, limit, "tokens in one statement")
    if is_deeper(code, limits.EXPRESSION_DEPTH):
        raise _limit_error(where, limits.EXPRESSION_DEPTH, "levels of brackets and operators")


@functools.lru_cache(maxsize=1024)
def outline(path: str, source: str) -> list[Statement]:
    """Return the file's top-level statements."""
    top: list[Statement] = []
    blocks: list[tuple[int, list[Statement]]] = [(-1, top)]
    decorators: list[Statement] = []
    for count, (indent, statement) in enumerate(_statements(path, source)):
        if count == limits.FILE_STATEMENTS:
            raise _limit_error(path, limits.FILE_STATEMENTS, "statements")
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
                raise _limit_error(f"{path}:{statement.line}", limits.BLOCK_DEPTH, "nested blocks")
    return top


def _limit_error(where: str, limit: int, what: str) -> SourceError:
    return SourceError(f"{where}: it has over {limit:,} {what}, the limit")


def _statements(path: str, source: str) -> Iterator[tuple[int, Statement]]:
    """Yield each statement in source order, with its indentation in columns."""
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
            indent += 1  # A body on the header's own line, as in `if a: b`, counts as indented.


def _opens_block(source: str, keyword: str, start: int, end: int) -> bool:
    """Tell the keywords `match` and `case` from variables, as in `match = 1` or `case: int`."""
    rest = source[start + len(keyword) : end].strip()
    return rest.endswith(":") and (rest[0] not in ":=.," or rest.startswith("..."))


def _statement_end(source: str, position: int, header: bool) -> tuple[int, int]:
    """Return where the statement at `position` ends, and where its assignment targets end.

    A `header`, such as `if a:`, ends at its colon.
    """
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
