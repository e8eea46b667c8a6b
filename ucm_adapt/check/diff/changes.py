"""Finds what changed between two releases in the engine symbols that our code depends on."""

from __future__ import annotations

import difflib
import textwrap
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

import libcst as cst

from ucm_adapt.check.checker import Checker
from ucm_adapt.check.diff import descriptions
from ucm_adapt.check.findings import Change, ChangeKind, Comparison, Role
from ucm_adapt.check.resolve.names.constructors import constructor
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Module, Variable
from ucm_adapt.check.resolve.names.program import Program, Resolution
from ucm_adapt.check.resolve.names.signatures import Signature
from ucm_adapt.check.source.outline import Statement
from ucm_adapt.check.source.syntax import normalize

_CONTEXT = 2  # This many statements are shown on each side of a change.


@dataclass(frozen=True)
class _DiffLine:
    """One statement's text, and a key that ignores its formatting."""

    key: Hashable
    text: str


def compare(old: Checker, new: Checker) -> Comparison:
    """Check both releases, and compare every symbol that our code uses in either."""
    reports = old.report(hints=False), new.report(hints=False)
    roles: dict[tuple[Definition | None, Definition | None], set[Role]] = defaultdict(set)
    # Definitions are paired by symbol, because each lookup of a `self.x` makes a new Definition.
    counterparts = {symbol: _find(new.program, symbol) for symbol in old.definitions}
    for use in reports[0].uses:
        roles[old.definitions[use.symbol], counterparts[use.symbol]].add(use.role)
    pairs = {after.symbol: (before, after) for before, after in roles if after}
    for use in reports[1].uses:
        if use.symbol not in pairs:
            pairs[use.symbol] = _find(old.program, use.symbol), new.definitions[use.symbol]
        roles[pairs[use.symbol]].add(use.role)

    changes: dict[tuple[ChangeKind, str], Change] = {}
    for (before, now), used_as in roles.items():
        for change in _differences(old, new, before, now, tuple(sorted(used_as))):
            key = change.kind, change.symbol
            # A base's new member that we also use is found twice: as a member, and as a use.
            first = changes.setdefault(key, change)
            if change.inherited:
                changes[key] = replace(change, roles=first.roles)
    order = sorted(changes, key=lambda key: (list(ChangeKind).index(key[0]), key[1]))
    return Comparison(
        reports[0].engine,
        reports[0].release,
        reports[1].release,
        tuple(map(changes.__getitem__, order)),
    )


def _find(program: Program, symbol: str) -> Definition | None:
    """Return the definition that a symbol leads to, which may be elsewhere through a re-export."""
    module, _, path = symbol.partition(":")
    found: Resolution | None = program.module(module)
    for name in path.split(".") if path else ():
        if isinstance(found, Module):
            found = program.export(found, name, at_run_time=False)
        else:
            found = program.member(found, name) if isinstance(found, Class) else None
    return found if isinstance(found, Definition) else None


def _differences(
    old: Checker,
    new: Checker,
    before: Definition | None,
    after: Definition | None,
    roles: tuple[Role, ...],
) -> Iterator[Change]:
    if before is None or after is None:
        if before:
            yield Change(ChangeKind.REMOVED, before.symbol, roles, _marked("-", _header(before)))
        elif after:
            yield Change(ChangeKind.ADDED, after.symbol, roles, _marked("+", _header(after)))
        return
    if before.symbol != after.symbol:
        places = f"-{before.symbol}", f"+{after.symbol}"
        yield Change(ChangeKind.MOVED, after.symbol, roles, places, moved_from=before.symbol)
    if isinstance(before, Class) and isinstance(after, Class):
        if Role.CALLS in roles:
            was, now = _constructor(old.program, before), _constructor(new.program, after)
            if lines := _diff(_fields(was), _fields(now)):
                detail = "; ".join(descriptions.kept_parameter_changes(was, now))
                change = Change(ChangeKind.SIGNATURE, after.symbol, roles, lines, detail=detail)
                yield _with_parameters(change, was, now)
        if Role.SUBCLASSES in roles:
            had = {name for cls in old.program.mro_classes(before) for name in cls.names()}
            yield from _new_members(new, after, had, roles)
        return
    if lines := _diff(_header(before), _header(after)):
        detail = "; ".join(descriptions.declaration_changes(before, after))
        change = Change(ChangeKind.SIGNATURE, after.symbol, roles, lines, detail=detail)
        if isinstance(before, Function) and isinstance(after, Function):
            change = _with_parameters(change, before.bound_signature, after.bound_signature)
        yield change
    if isinstance(before, Function) and isinstance(after, Function):
        lines = _diff(list(_body(before.body, 0)), list(_body(after.body, 0)))
        if lines:
            yield Change(ChangeKind.BODY, after.symbol, roles, lines)


def _with_parameters(change: Change, before: Signature, after: Signature) -> Change:
    return replace(
        change,
        parameters_added=descriptions.new_parameters(before, after),
        parameters_removed=descriptions.new_parameters(after, before),
    )


def _new_members(
    new: Checker, base: Class, had: set[str], roles: tuple[Role, ...]
) -> Iterator[Change]:
    """Yield the members that a base class of ours has gained. It `had` the others before."""
    program = new.program
    ours = [cls for cls in new.classes if base in program.mro_classes(cls)]
    for name in {name for cls in program.mro_classes(base) for name in cls.names()} - had:
        if isinstance(member := program.member(base, name), Definition):
            found = (program.member(cls, name) for cls in ours)
            yield Change(
                ChangeKind.ADDED,
                member.symbol,
                roles,
                _marked("+", _header(member)),
                detail=descriptions.default(member),
                doc=descriptions.first_sentence(member),
                inherited=any(isinstance(d, Definition) and program.in_engine(d) for d in found),
            )


def _header(definition: Definition) -> list[_DiffLine]:
    """Return a function's or class's decorators and header, or a variable's annotation."""
    if isinstance(definition, Variable):
        annotation = definition.annotation
        code = f": {cst.Module([]).code_for_node(annotation)}" if annotation else ""
        return [_DiffLine(normalize(annotation), definition.name + code)]
    if isinstance(definition, Module):
        return []
    return [_line(s, 0) for s in (*definition.statement.decorators, definition.statement)]


def _constructor(program: Program, cls: Class) -> Signature:
    found = constructor(program, cls)
    return found[1] if found else Signature()


def _fields(signature: Signature) -> list[_DiffLine]:
    return [_DiffLine(p, p.name if p.required else f"{p.name}=...") for p in signature.parameters]


def _body(statements: list[Statement], depth: int) -> Iterator[_DiffLine]:
    for statement in _with_elifs(statements):
        node = statement.node
        if isinstance(node, cst.Expr) and isinstance(node.value, cst.SimpleString):
            continue  # A docstring is ignored, as comments are.
        yield from (_line(s, depth) for s in (*statement.decorators, statement))
        yield from _body(statement.body, depth + 1)


def _with_elifs(statements: list[Statement]) -> Iterator[Statement]:
    """Rewrite an `else` that holds only an `if` as `elif`, so that both forms compare equal."""
    previous = ""
    for statement in statements:
        inner = [clause.keyword for clause in statement.body]
        is_one_if = inner[:1] == ["if"] and {"elif", "else"}.issuperset(inner[1:])
        if statement.keyword == "else" and previous in ("if", "elif") and is_one_if:
            first, *rest = statement.body
            yield from _with_elifs([replace(first, keyword="elif", text=f"el{first.text}"), *rest])
        else:
            yield statement
        previous = statement.keyword


def _line(statement: Statement, depth: int) -> _DiffLine:
    first, _, rest = statement.text.partition("\n")
    # Continuation lines still have the file's indentation, which the first line has lost.
    closes = rest.rpartition("\n")[2].lstrip().startswith((")", "]", "}"))
    rest = textwrap.indent(textwrap.dedent(rest), "" if closes else "    ")
    text = textwrap.indent(f"{first}\n{rest}".rstrip(), "    " * depth)
    return _DiffLine((depth, statement.keyword, normalize(statement.node)), text)


def _diff(before: list[_DiffLine], after: list[_DiffLine]) -> tuple[str, ...]:
    """Return the lines of a unified diff, with ` ...` between hunks."""
    keys = [line.key for line in before], [line.key for line in after]
    shown: list[str] = []
    for hunk in difflib.SequenceMatcher(None, *keys, autojunk=False).get_grouped_opcodes(_CONTEXT):
        shown += [" ..."] if shown else []
        for tag, start, end, new_start, new_end in hunk:
            if tag == "equal":
                shown += _marked(" ", after[new_start:new_end])
            else:
                shown += _marked("-", before[start:end]) + _marked("+", after[new_start:new_end])
    return tuple(shown)


def _marked(mark: str, lines: list[_DiffLine]) -> tuple[str, ...]:
    return tuple(mark + part for line in lines for part in line.text.split("\n"))
