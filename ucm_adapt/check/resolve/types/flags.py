"""Decides the tests of the matrix's flags, so that code for other releases is not checked.

In `flag("vllm", "has_option") and config.option`, the attribute is read only on the releases in
the flag's range. The evaluator and the walker leave out whatever such a test rules out.
"""

from __future__ import annotations

import libcst as cst

from ucm_adapt.check.resolve.names.program import is_our_function
from ucm_adapt.check.resolve.types.frame import Frame
from ucm_adapt.check.source.syntax import string_value

_FLAG = "ucm_adapt.compat.matrix:flag"


def flag_truth(frame: Frame, test: cst.BaseExpression) -> bool | None:
    """Return the truth of `test` on this release, or None unless flags alone decide it."""
    if not frame.inference.flags:
        return None
    match test:
        case cst.UnaryOperation(operator=cst.Not(), expression=operand):
            truth = flag_truth(frame, operand)
            return None if truth is None else not truth
        case cst.BooleanOperation(left=left, operator=operator):
            # Only a left operand that short-circuits decides the whole.
            truth = flag_truth(frame, left)
            return truth if truth is isinstance(operator, cst.Or) else None
        case cst.Call(func=callee, args=[engine, name]):
            if string_value(engine.value) == frame.program.engine and _is_flag(frame, callee):
                return frame.inference.flags.get(string_value(name.value) or "")
    return None


def _is_flag(frame: Frame, callee: cst.BaseExpression) -> bool:
    return is_our_function(frame.program.resolve_expression(frame.scope, callee), _FLAG)
