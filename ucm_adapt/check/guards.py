"""Recognises the code with which a plugin prepares for an engine that differs."""

from __future__ import annotations

import re
from enum import Flag, auto

from ucm_adapt.check.outline import Statement


class Guard(Flag):
    """The failures for which the code around a statement is prepared."""

    NOTHING = 0
    IMPORT = auto()
    ATTRIBUTE = auto()
    CALL = auto()
    EVERYTHING = IMPORT | ATTRIBUTE | CALL


_CAUGHT = {
    "ImportError": Guard.IMPORT,
    "ModuleNotFoundError": Guard.IMPORT,
    "AttributeError": Guard.ATTRIBUTE,
    "TypeError": Guard.CALL,
    "Exception": Guard.IMPORT,
    "BaseException": Guard.IMPORT,
}
_PROBE = re.compile(r"\bhasattr\(|\bfind_spec\(|\bsignature\(|\.parameters\b|[vV]ersion|VERSION")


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


def implied_by(test: Statement) -> Guard:
    """For an `if` that asks which engine this is: either branch may be for another release."""
    if _PROBE.search(test.text) or re.match(r"if\s+(\w+\.)?TYPE_CHECKING\b", test.text):
        return Guard.EVERYTHING
    return Guard.NOTHING


def implied_after(test: Statement) -> Guard:
    """What follows `if hasattr(…): return …` is its `else`, the way for another release."""
    returns = bool(test.body) and test.body[-1].keyword == "return"
    return implied_by(test) if returns and "not hasattr(" not in test.text else Guard.NOTHING
