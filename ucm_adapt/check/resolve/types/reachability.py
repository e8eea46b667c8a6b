"""Follows what the release settles, through tests, flags and the branches that they choose."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from ucm_adapt.check.resolve.types.values import (
    FALSE,
    NONE,
    TRUE,
    Collection,
    Fact,
    Table,
    Value,
    either,
    options,
)
from ucm_adapt.check.source.outline import Statement

_CLAUSES = ("elif", "else", "except", "finally")
EMPTY = (NONE, FALSE, Collection(NONE), Table(NONE, NONE))


def truth_of(name: str) -> str:
    """The key under which a variable's truth is known: a fact, or NONE while it is still empty."""
    return f"{name}.__bool__"


def fact_of(value: Value) -> Fact | None:
    """What the release settles about a test's value. None if that is no matter of the release."""
    choices = options(value)
    if not any(isinstance(choice, Fact) for choice in choices):
        return None
    return value if isinstance(value, Fact) else Fact(None)


def is_elsewhere(test: Value, outcome: bool) -> bool:
    """Whether the code that runs on that outcome of a test is, or may be, for another release."""
    fact = fact_of(test)
    return fact is not None and fact.holds is not outcome


def negated(value: Value) -> Fact | None:
    fact = fact_of(value)
    return fact and Fact(None if fact.holds is None else not fact.holds)


def combined(left: Value, right: Value, is_and: bool) -> Value:
    """The value of `left and right`, or of `left or right`."""
    deciding, neutral = Fact(not is_and), Fact(is_and)
    if deciding in (left, right):
        return deciding
    if neutral in (left, right):
        return right if left == neutral else left
    return fact_of(left) or fact_of(right) or either([left, right])


def settled(value: Value) -> Value:
    """For a value that the release has chosen: a constant becomes a fact about the release."""
    return Fact(False) if value in EMPTY else Fact(True) if value == TRUE else value


def compared_with_none(node: cst.Comparison, left: Value) -> Fact | None:
    """For `x is None` and `x is not None`, where `x` is what a feature test gave."""
    (first, *others), fact = node.comparisons, fact_of(left)
    if others or not (isinstance(first.comparator, cst.Name) and first.comparator.value == "None"):
        return None
    return negated(fact) if isinstance(first.operator, (cst.Is, cst.Equal)) else fact


def compounds(body: list[Statement]) -> list[list[Statement]]:
    """Each statement together with the clauses that continue it."""
    grouped: list[list[Statement]] = []
    for statement in body:
        if statement.keyword in _CLAUSES and grouped:
            grouped[-1].append(statement)
        else:
            grouped.append([statement])
    return grouped


def enclosing(body: list[Statement], statement: Statement) -> Iterator[list[Statement]]:
    """For each compound around a statement, its clauses up to the one that holds the statement."""
    for clauses in compounds(body):
        for index, clause in enumerate(clauses):
            is_block = clause.keyword not in ("def", "class") and clause is not statement
            if is_block and statement in clause.walk():
                yield clauses[: index + 1]
                yield from enclosing(clause.body, statement)
                return
