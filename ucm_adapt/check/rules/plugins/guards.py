"""Recognises guards, which are the tests and handlers with which a plugin fits several releases."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import Flag, auto

from ucm_adapt.check.resolve.types.reachability import may_be_unreachable
from ucm_adapt.check.resolve.types.values import Value
from ucm_adapt.check.source.outline import Statement


class Guard(Flag):
    """The failures that the code around a statement is prepared for."""

    NOTHING = 0
    IMPORT = auto()
    ATTRIBUTE = auto()
    CALL = auto()
    ITEM = auto()  # A subscript or the unpacking of a tuple may fail.
    UNREACHABLE = auto()  # The code is not meant to run on this release at all.
    EVERYTHING = IMPORT | ATTRIBUTE | CALL | ITEM
    OTHER_RELEASE = EVERYTHING | UNREACHABLE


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
_FEATURE_TEST = re.compile(r"\bhasattr\(|\bfind_spec\(|\bsignature\(|\.parameters\b")


def caught_by(header: Statement) -> Guard:
    """Return the failures that an `except` clause or a `with suppress(…)` catches.

    `except Exception` guards only imports. Around an attribute or a call, it is ordinary error
    handling, and no sign that the plugin expects another release.
    """
    if header.keyword == "with" and "suppress(" not in header.text:
        return Guard.NOTHING
    guard = Guard.NOTHING
    for word in re.findall(r"\w+", header.text)[1:] or ["BaseException"]:
        guard |= _CAUGHT.get(word, Guard.NOTHING)
    return guard


def handled_by(handlers: Iterable[Statement]) -> Guard:
    """Return the failures that a `try` survives. A handler that always raises does not count."""
    guard = fatal = Guard.NOTHING
    for handler in handlers:
        if _always_raises(handler):
            fatal |= caught_by(handler)
        else:
            guard |= caught_by(handler) & ~fatal
    return guard


def implied_by(test: Statement) -> Guard:
    """Return the guard for both branches of an `if` that has a feature test or TYPE_CHECKING."""
    if _FEATURE_TEST.search(test.text) or re.match(r"if\s+(\w+\.)?TYPE_CHECKING\b", test.text):
        return Guard.EVERYTHING
    return Guard.NOTHING


def implied_after(test: Statement) -> Guard:
    """Return the guard for the code after `if hasattr(…): return …`, which acts as its `else`."""
    returns = bool(test.body) and test.body[-1].keyword == "return"
    is_alternative = returns and "not hasattr(" not in test.text
    return implied_by(test) if is_alternative else Guard.NOTHING


def for_outcome(test: Value, outcome: bool) -> Guard:
    """Return the guard for the code that runs only if `test` gives `outcome`."""
    return Guard.OTHER_RELEASE if may_be_unreachable(test, outcome) else Guard.NOTHING


def _always_raises(handler: Statement) -> bool:
    escapes = any(s.keyword in ("return", "continue", "break") for s in handler.walk())
    return not escapes and any(
        s.keyword == "raise" or s.text.startswith("sys.exit(") for s in handler.body
    )
