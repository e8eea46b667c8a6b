"""Recognises the code with which a plugin prepares for an engine that differs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Flag, auto

from ucm_adapt.check.resolve.types.reachability import is_elsewhere
from ucm_adapt.check.resolve.types.values import Value
from ucm_adapt.check.source.outline import Statement


class Guard(Flag):
    """The failures for which the code around a statement is prepared."""

    NOTHING = 0
    IMPORT = auto()
    ATTRIBUTE = auto()
    CALL = auto()
    ITEM = auto()  # a subscript, or the unpacking of a tuple
    GATE = auto()  # the code is not meant to run on this release at all
    EVERYTHING = IMPORT | ATTRIBUTE | CALL | ITEM
    OTHER_RELEASE = EVERYTHING | GATE


_CAUGHT = {
    "ImportError": Guard.IMPORT,
    "ModuleNotFoundError": Guard.IMPORT,
    "AttributeError": Guard.ATTRIBUTE,
    "TypeError": Guard.CALL,
    "IndexError": Guard.ITEM,
    "KeyError": Guard.ITEM,
    "ValueError": Guard.ITEM,
    "Exception": Guard.IMPORT,
    "BaseException": Guard.IMPORT,
}
_PROBE = re.compile(r"\bhasattr\(|\bfind_spec\(|\bsignature\(|\.parameters\b")


def caught_by(header: Statement) -> Guard:
    """For an `except` clause or a `with suppress(…)`.

    A catch-all around an attribute or a call is error handling, not a way to fit two releases.
    """
    if header.keyword == "with" and "suppress(" not in header.text:
        return Guard.NOTHING
    guard = Guard.NOTHING
    for word in re.findall(r"\w+", header.text)[1:] or ["BaseException"]:
        guard |= _CAUGHT.get(word, Guard.NOTHING)
    return guard


def survived_by(handlers: Iterable[Statement]) -> Guard:
    """For a `try`. A handler that always raises only rewords the failure."""
    guard = fatal = Guard.NOTHING
    for handler in handlers:
        if _always_raises(handler):
            fatal |= caught_by(handler)
        else:
            guard |= caught_by(handler) & ~fatal
    return guard


def implied_by(test: Statement) -> Guard:
    """For an `if` that asks what the engine has: either branch may be for another release."""
    if _PROBE.search(test.text) or re.match(r"if\s+(\w+\.)?TYPE_CHECKING\b", test.text):
        return Guard.EVERYTHING
    return Guard.NOTHING


def implied_after(test: Statement) -> Guard:
    """What follows `if hasattr(…): return …` is its `else`, the way for another release."""
    returns = bool(test.body) and test.body[-1].keyword == "return"
    is_fork = returns and "not hasattr(" not in test.text
    return implied_by(test) if is_fork else Guard.NOTHING


def for_outcome(test: Value, outcome: bool) -> Guard:
    return Guard.OTHER_RELEASE if is_elsewhere(test, outcome) else Guard.NOTHING


def _always_raises(handler: Statement) -> bool:
    escapes = any(s.keyword in ("return", "continue", "break") for s in handler.walk())
    return not escapes and any(
        s.keyword == "raise" or s.text.startswith("sys.exit(") for s in handler.body
    )
