"""The types of the variables at one point in a scope, and the basic steps that act on values."""

from __future__ import annotations

import abc
from typing import TypeVar

import libcst as cst

from ucm_adapt.check.resolve.names.constructors import named_tuple_fields
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Module, Scope
from ucm_adapt.check.resolve.names.program import External, Resolution
from ucm_adapt.check.resolve.types import operations, reachability, values
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.resolve.types.observer import Observer, Usage
from ucm_adapt.check.resolve.types.values import (
    ALWAYS_FALSE,
    ALWAYS_TRUE,
    NONE,
    BoundMethod,
    CollectionValue,
    Instance,
    StaticCondition,
    TupleValue,
    Value,
    element,
    union,
    union_items,
)
from ucm_adapt.check.source.syntax import dotted_name

# The keys are variables, and dotted paths such as `self.spec` that `isinstance` has narrowed.
TypeMap = dict[str, Value]

# The result of reflection on an engine object, as in `inspect.signature(f)` or `cls._fields`.
REFLECTION = External("<description>")

ENTRIES_PER_STEP = 25  # To copy or scan this many entries of a TypeMap costs one step.

_MERGES_PER_STEP = 4
_REFLECTIVE_ATTRIBUTES = {
    "__dataclass_fields__",
    "__annotations__",
    "__code__",
    "__dict__",
    "_fields",
}

_FrameT = TypeVar("_FrameT", bound="Frame")


class Frame(abc.ABC):
    """What is known about the variables at one point in a scope.

    Each branch of an `if` works on a `fork` of the frame, and `join` merges the results. The
    only subclass is `Evaluator`. It is separate so that the modules for calls, containers and
    narrowing can evaluate a subexpression without importing the evaluator, which imports them.
    """

    def __init__(
        self, inference: Inference, scope: Scope, known: TypeMap, observer: Observer
    ) -> None:
        self.inference = inference
        self.program = inference.program
        self.scope = scope
        self.known = known
        self.observer = observer

    @abc.abstractmethod
    def value(self, node: cst.BaseExpression, usage: Usage = Usage.PASSED) -> Value:
        """Infer the value of an expression, and report each use inside it to the observer."""

    def fork(self: _FrameT, narrowed: TypeMap | None = None) -> _FrameT:
        """Copy the frame for a branch in which the types in `narrowed` hold."""
        self.program.budget.spend(len(self.known) / ENTRIES_PER_STEP)
        return type(self)(self.inference, self.scope, self.known | (narrowed or {}), self.observer)

    def unobserved(self) -> Frame:
        """Copy the frame to evaluate an expression again without reporting its uses twice."""
        return type(self)(self.inference, self.scope, self.fork().known, Observer())

    def join(self, branches: list[TypeMap]) -> None:
        """Continue after one of `branches` has run, so that each variable's type is a union.

        A dotted path stays narrowed only if every branch has narrowed it.
        """
        self.program.budget.spend(sum(map(len, branches)) / _MERGES_PER_STEP)
        merged = dict(branches[0]) if branches else {}
        for known in branches[1:]:
            for key, value in known.items():
                if merged.setdefault(key, value) is not value:
                    merged[key] = values.limit_size(union([merged[key], value]))
        self.known = {
            key: value
            for key, value in merged.items()
            if "." not in key or all(key in known for known in branches)
        }

    def bind(self, target: cst.BaseExpression, value: Value) -> Value:
        """Assign `value` to a target, and return it. An assignment to `a` un-narrows `a.b`."""
        if isinstance(target, (cst.Tuple, cst.List)):
            self._unpack(target, value)
            return value
        path = dotted_name(target) or ""
        if path in self.known or "." in path:
            self.program.budget.spend(len(self.known) / ENTRIES_PER_STEP)
            prefix = f"{path}."
            for stale in [key for key in self.known if key == path or key.startswith(prefix)]:
                del self.known[stale]
        if isinstance(target, cst.Name):
            self.known[target.value] = value
        else:
            self.value(target, Usage.STORED)
        return value

    def condition(self, node: cst.BaseExpression) -> Value:
        """Evaluate the test of an `if`, a `while` or an `assert`."""
        value = self.value(node, Usage.OPERAND)
        return self.static_truth(node) or value

    def static_truth(self, node: cst.BaseExpression) -> StaticCondition | None:
        """Return an expression's truth if the release decides it though its type does not.

        For example, `getattr(engine, "hook", None)` is always true on a release that has the
        hook, and a list is always false if only a branch for another release appends to it.
        """
        if not self.inference.plugin:
            return None
        if isinstance(node, cst.Name):
            return reachability.static_condition(self.known.get(reachability.truth_key(node.value)))
        if (
            isinstance(node, cst.Call)
            and dotted_name(node.func) == "getattr"
            and len(node.args) == 3
        ):
            found = self.unobserved().value(node)
            if isinstance(found, (Class, Function, BoundMethod)):
                return ALWAYS_TRUE
        return None

    def forget_emptiness(self, node: cst.BaseExpression) -> None:
        """Stop assuming that a variable is empty, because code that could fill it has seen it."""
        if self.inference.plugin and isinstance(node, cst.Name):
            key = reachability.truth_key(node.value)
            if self.known.get(key) in (NONE, ALWAYS_FALSE):
                del self.known[key]

    def attribute(self, owner: Value, name: str, usage: Usage = Usage.PASSED) -> Value:
        """Return the value of `owner.name`, and report the use."""
        lookups = [(option, self.lookup(option, name)) for option in union_items(owner)]
        self.observer.attribute(name, lookups, usage)
        if self.inference.plugin and name in _REFLECTIVE_ATTRIBUTES and self.is_from_engine(owner):
            return REFLECTION
        if owner == REFLECTION:
            return owner
        return union(
            self.inference.member_of(option, found)
            if isinstance(option, (Class, Instance))
            else self.inference.value_of(found)
            for option, found in lookups
        )

    def lookup(self, owner: Value, name: str) -> Resolution | None:
        """Find the definition of `owner.name`, for an owner that is not a union."""
        if isinstance(owner, Module):
            return self.program.export(owner, name)
        if isinstance(owner, Class):
            found = self.program.member(owner, name)
            of_metaclass = not isinstance(found, Definition) and hasattr(abc.ABCMeta, name)
            return External(f"abc.ABCMeta.{name}") if of_metaclass else found
        if isinstance(owner, Instance):
            return self.program.member(owner.cls, name, inherited=owner.via_super)
        return External(f"{owner.name}.{name}") if isinstance(owner, External) else None

    def special_method_result(self, owner: Value, name: str) -> Value:
        """Return what a special method of `owner`, such as `__getitem__`, returns."""
        method = self.lookup(owner, name) if isinstance(owner, Instance) else None
        return self.inference.result_of(method) if isinstance(method, Function) else None

    def iterate(self, value: Value, asynchronous: bool = False) -> Value:
        """Report a loop over `value`, and return the value of the loop's variable."""
        loop = operations.ASYNC_ITERATION if asynchronous else operations.ITERATION
        self.observer.operation(value, loop)
        return element(self.as_container(value))

    def enter(self, manager: Value, asynchronous: bool) -> Value:
        """Report `with manager as x`, and return the value of `x`."""
        entry = operations.ASYNC_CONTEXT if asynchronous else operations.CONTEXT
        self.observer.operation(manager, entry)
        entered = self.special_method_result(manager, entry.methods[0])
        return values.unwrap_deferred(entered or manager)

    def apply_operator(self, operator: cst.CSTNode, left: Value, right: Value = None) -> None:
        """Report the special methods that an operator needs of its operands."""
        for value, operation in operations.by_operator(operator, left, right):
            self.observer.operation(value, operation)

    def as_container(self, value: Value) -> Value:
        """Treat a named tuple as a tuple, and an object with `__iter__` as a collection."""
        containers = []
        for option in union_items(value):
            if isinstance(option, Instance):
                if fields := named_tuple_fields(self.program, option.cls):
                    option = TupleValue(tuple(map(self.inference.value_of, fields)))
                else:
                    iterator = self.special_method_result(option, "__iter__")
                    option = iterator if isinstance(iterator, CollectionValue) else None
            containers.append(option)
        return union(containers)

    def is_from_engine(self, value: Value) -> bool:
        """Return whether the engine defines the value, or the class of which it is an instance."""
        value = value.function if isinstance(value, BoundMethod) else value
        value = value.cls if isinstance(value, Instance) else value
        return isinstance(value, Definition) and self.program.in_engine(value)

    def _unpack(self, targets: cst.Tuple | cst.List, value: Value) -> None:
        self.observer.operation(value, operations.unpacking(targets.elements))
        container = self.as_container(value)
        offset = 0  # Targets after a starred one count from the end: in `a, *b, c`, `c` is -1.
        for index, target in enumerate(targets.elements):
            if isinstance(target, cst.StarredElement):
                offset = len(targets.elements)
                self.bind(target.value, CollectionValue(_unpacked_item(container, None)))
            else:
                self.bind(target.value, _unpacked_item(container, index - offset))


def _unpacked_item(container: Value, index: int | None) -> Value:
    """Return one target's value. Unlike a subscript, unpacking a mapping gives its keys."""
    return union(
        values.item(option, index) if isinstance(option, TupleValue) else element(option)
        for option in union_items(container)
    )
