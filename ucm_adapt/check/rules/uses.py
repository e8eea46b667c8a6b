"""Connects the evaluator to the rules: each use that it reports goes to the matching rule."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import libcst as cst

from ucm_adapt.check.findings import Kind
from ucm_adapt.check.resolve.names.definitions import Function
from ucm_adapt.check.resolve.names.program import Resolution
from ucm_adapt.check.resolve.types import access
from ucm_adapt.check.resolve.types.observer import ArgumentValues, Observer, Usage
from ucm_adapt.check.resolve.types.operations import Operation
from ucm_adapt.check.resolve.types.values import Value
from ucm_adapt.check.rules.attributes import check_attribute
from ucm_adapt.check.rules.calls import check_call
from ucm_adapt.check.rules.context import RuleContext
from ucm_adapt.check.rules.operations import check_operation
from ucm_adapt.check.rules.plugins.guards import for_outcome


class UseChecker(RuleContext, Observer):
    """A rule context that observes the evaluator, and checks each use as it is reported."""

    def name(self, name: str) -> None:
        self.names.add(name)
        self.add_reference(name)

    def attribute(
        self, name: str, lookups: Sequence[tuple[Value, Resolution | None]], usage: Usage
    ) -> None:
        self.add_reference(name)
        check_attribute(self, name, lookups, usage)

    def call(
        self, callees: Sequence[Value], node: cst.Call, given: ArgumentValues, usage: Usage
    ) -> None:
        check_call(self, callees, node, given, usage)

    def operation(self, value: Value, operation: Operation) -> None:
        check_operation(self, value, operation)

    def branch(self, test: Value, outcome: bool) -> contextlib.AbstractContextManager[None]:
        return self.guarded(for_outcome(test, outcome))

    def variant(self, candidates: Sequence[str], chosen: Sequence[str]) -> None:
        if len(chosen) != 1:
            detail = f"the matrix selects {len(chosen)} of {', '.join(candidates)}, not one"
            self.report(Kind.NO_SINGLE_VARIANT, self.program.engine, detail, "variant")

    def check_annotation(
        self, function: Function, name: str, given: Value, expected: Value
    ) -> None:
        """Require our annotation of a parameter to agree with that of the engine's `function`.

        The body of an override or a patch is checked against our annotation, `expected`. That
        proves nothing if the engine passes another type, `given`.
        """
        if mismatch := access.type_mismatch(self.program, given, expected):
            detail = f"`{name}` is {mismatch[0]}, and is annotated here as {mismatch[1]}"
            self.report(Kind.TYPE_CHANGED, function.symbol, detail, name, "only an annotation")
