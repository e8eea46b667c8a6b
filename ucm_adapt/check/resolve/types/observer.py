"""The interface through which the evaluator reports each use of a value to the rules."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import libcst as cst

from ucm_adapt.check.resolve.names.program import Resolution
from ucm_adapt.check.resolve.types.operations import Operation
from ucm_adapt.check.resolve.types.values import Value


class Usage(Enum):
    """How the surrounding code uses an expression. It extends the `ctx` of Python's `ast`."""

    PASSED = auto()  # The value is assigned, returned or given as an argument.
    OPERAND = auto()  # The value is tested, compared, indexed or iterated over.
    CALLED = auto()
    CALLBACK = auto()  # The value may be a method that is not called, as in `f: Callable = a.b`.
    AWAITED = auto()
    STORED = auto()  # The expression is the target of an assignment.
    DELETED = auto()
    KEY = auto()  # The name is a key of a TypedDict.
    FEATURE_TEST = auto()  # The name is given to `hasattr`, or to `getattr` with a default.


class ArgumentValues(NamedTuple):
    """The inferred values of a call's arguments."""

    positional: list[Value]
    keywords: Mapping[str, Value]


class Observer:
    """Receives each use as it is evaluated. This base class ignores them, for plain inference."""

    def name(self, name: str) -> None:
        """A bare name is evaluated."""

    def attribute(
        self, name: str, lookups: Sequence[tuple[Value, Resolution | None]], usage: Usage
    ) -> None:
        """An attribute is used. `lookups` pairs each possible owner with what `name` is there."""

    def call(
        self, callees: Sequence[Value], node: cst.Call, given: ArgumentValues, usage: Usage
    ) -> None:
        """A call is made. `callees` has several entries if the callee's type is a union."""

    def operation(self, value: Value, operation: Operation) -> None:
        """Syntax, such as a loop or a subscript, calls a special method of `value`."""

    def branch(self, test: Value, outcome: bool) -> contextlib.AbstractContextManager[None]:
        """Return a context that is open around code which runs only if `test` gives `outcome`."""
        return contextlib.nullcontext()

    def variant(self, candidates: Sequence[str], chosen: Sequence[str]) -> None:
        """`matrix.variant()` is called, and the matrix selects `chosen` among `candidates`."""
