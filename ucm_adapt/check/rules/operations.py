"""The rule for syntax: a value must support the loop, subscript or operator that is applied."""

from __future__ import annotations

import functools

from ucm_adapt.check.findings import Kind
from ucm_adapt.check.resolve.types.operations import Operation, why_unsupported
from ucm_adapt.check.resolve.types.values import Instance, Value, union_items
from ucm_adapt.check.rules.context import RuleContext
from ucm_adapt.check.rules.plugins.guards import Guard


def check_operation(context: RuleContext, value: Value, operation: Operation) -> None:
    """Report an operation if none of the types that `value` may have supports it."""
    program = context.program
    reasons = [why_unsupported(program, option, operation) for option in union_items(value)]
    if not (reasons[0] and all(reasons)):
        return
    symbol, detail = reasons[0]
    owner = union_items(value)[0]
    suppression = context.if_guarded(Guard.CALL | Guard.ITEM | Guard.ATTRIBUTE)
    late = None
    if (suppressions := context.suppressions) and isinstance(owner, Instance):
        if symbol.endswith(operation.methods[0]):  # The class lacks the special method.
            found = (suppressions.for_absent(owner, name, True) for name in operation.methods)
            suppression = suppression or next(filter(None, found), None)
        late = functools.partial(
            suppressions.for_argument,
            owner,
            lambda actual: not why_unsupported(program, actual, operation),
        )
    context.report(Kind.OPERATION_GONE, symbol, detail, suppression=suppression, late=late)
