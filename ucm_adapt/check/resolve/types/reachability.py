"""Works out which branches of a plugin run on this release, by combining static conditions.

A static condition is the result of a version test, or of a feature test such as `hasattr`.
"""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from ucm_adapt.check.resolve.types.values import (
    ALWAYS_FALSE,
    ALWAYS_TRUE,
    FALSE,
    NONE,
    TRUE,
    TRUTH_UNKNOWN,
    CollectionValue,
    MappingValue,
    StaticCondition,
    Value,
    union,
    union_items,
)
from ucm_adapt.check.source.outline import Statement

_CLAUSES = ("elif", "else", "except", "finally")
EMPTY = (NONE, FALSE, CollectionValue(NONE), MappingValue(NONE, NONE))


def truth_key(name: str) -> str:
    """Return the key under which a frame records the truth of the variable `name`.

    The entry is a static condition, or NONE while the variable still holds an empty literal.
    """
    return f"{name}.__bool__"


def static_condition(value: Value) -> StaticCondition | None:
    """Return the value as a static condition, or None if it does not depend on the release."""
    choices = union_items(value)
    if not any(isinstance(choice, StaticCondition) for choice in choices):
        return None
    return value if isinstance(value, StaticCondition) else TRUTH_UNKNOWN


def may_be_unreachable(test: Value, outcome: bool) -> bool:
    """Return whether the branch for `outcome` is, or may be, meant for another release."""
    condition = static_condition(test)
    return condition is not None and condition.holds is not outcome


def negated(value: Value) -> StaticCondition | None:
    """Return the value of `not value`, if that is a static condition."""
    condition = static_condition(value)
    return condition and StaticCondition(None if condition.holds is None else not condition.holds)


def combined(left: Value, right: Value, is_and: bool) -> Value:
    """Return the value of `left and right`, or of `left or right`."""
    deciding, neutral = StaticCondition(not is_and), StaticCondition(is_and)
    if deciding in (left, right):
        return deciding
    if neutral in (left, right):
        return right if left == neutral else left
    return static_condition(left) or static_condition(right) or union([left, right])


def as_static_condition(value: Value) -> Value:
    """Turn a constant that a static condition has selected, such as `[]`, into one as well."""
    if value in EMPTY:
        return ALWAYS_FALSE
    return ALWAYS_TRUE if value == TRUE else value


def compared_with_none(node: cst.Comparison, left: Value) -> StaticCondition | None:
    """Decide `x is None` or `x is not None`, where `x` is the result of a feature test."""
    (first, *others), condition = node.comparisons, static_condition(left)
    if others or not (isinstance(first.comparator, cst.Name) and first.comparator.value == "None"):
        return None
    return negated(condition) if isinstance(first.operator, (cst.Is, cst.Equal)) else condition


def group_clauses(body: list[Statement]) -> list[list[Statement]]:
    """Group each statement with the clauses that continue it, such as `elif` and `else`."""
    grouped: list[list[Statement]] = []
    for statement in body:
        if statement.keyword in _CLAUSES and grouped:
            grouped[-1].append(statement)
        else:
            grouped.append([statement])
    return grouped


def enclosing_clauses(body: list[Statement], statement: Statement) -> Iterator[list[Statement]]:
    """For each compound statement around `statement`, yield its clauses up to the enclosing one."""
    for clauses in group_clauses(body):
        for index, clause in enumerate(clauses):
            is_block = clause.keyword not in ("def", "class") and clause is not statement
            if is_block and statement in clause.walk():
                yield clauses[: index + 1]
                yield from enclosing_clauses(clause.body, statement)
                return
