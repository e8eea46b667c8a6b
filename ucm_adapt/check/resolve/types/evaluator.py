"""Infers the value of any expression, and reports each use inside it to an observer.

This module dispatches on the kind of expression, and handles names and operators itself.
Calls are in `calls`, and container literals and subscripts are in `containers`.
"""

from __future__ import annotations

import libcst as cst

from ucm_adapt.check.resolve.names.definitions import Class, Scope
from ucm_adapt.check.resolve.types import calls, containers, narrowing, operations, reachability
from ucm_adapt.check.resolve.types.flags import flag_truth
from ucm_adapt.check.resolve.types.frame import ENTRIES_PER_STEP, REFLECTION, Frame, TypeMap
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.resolve.types.observer import Observer, Usage
from ucm_adapt.check.resolve.types.values import (
    ALWAYS_FALSE,
    NUMBER,
    OBJECT,
    SCALAR,
    TRUTH_UNKNOWN,
    CollectionValue,
    MappingValue,
    StaticCondition,
    Untyped,
    Value,
    limit_size,
    union,
    union_items,
    unwrap_deferred,
)
from ucm_adapt.check.source.syntax import child_expressions, dotted_name

_STEPS_PER_NODE = 4  # This includes the cost of parsing the node.


def evaluate(inference: Inference, scope: Scope, node: cst.BaseExpression) -> Value:
    """Infer an expression's value without regard to control flow, and report nothing."""
    return Evaluator(inference, scope, {}, Observer()).value(node)


class Evaluator(Frame):
    """A frame that can evaluate every kind of expression. The rules use only this class."""

    def value(self, node: cst.BaseExpression, usage: Usage = Usage.PASSED) -> Value:
        self.program.budget.spend(_STEPS_PER_NODE)
        match node:
            case cst.Name():
                return self._name(node, usage)
            case cst.Attribute():
                owner = self.value(node.value, Usage.OPERAND)
                found = self.attribute(owner, node.attr.value, usage)
                path = dotted_name(node) or ""
                self.program.budget.spend(path.count(".") / ENTRIES_PER_STEP * _STEPS_PER_NODE)
                return self.known.get(path, found)
            case cst.Call():
                return limit_size(calls.evaluate_call(self, node, usage))
            case cst.Subscript():
                return containers.evaluate_subscript(self, node, usage)
            case cst.BooleanOperation():
                return limit_size(self._boolean_operation(node, usage))
            case cst.IfExp():
                return limit_size(self._conditional(node, usage))
            case cst.Comparison():
                return self._comparison(node)
            case cst.NamedExpr():
                return self.bind(node.target, self.value(node.value, usage))
            case cst.Await():
                awaited = self.value(node.expression, Usage.AWAITED)
                self.observer.operation(awaited, operations.AWAITING)
                return unwrap_deferred(awaited)
            case cst.Lambda():
                return calls.evaluate_lambda(self, node, None)
            case cst.BaseSimpleComp() | cst.DictComp():
                return limit_size(containers.evaluate_comprehension(self, node))
            case cst.Tuple() | cst.List() | cst.Set():
                return limit_size(containers.evaluate_sequence(self, node))
            case cst.Dict():
                return limit_size(containers.evaluate_dict(self, node))
        return limit_size(self._other(node))

    def narrow(self, test: cst.BaseExpression, outcome: bool) -> TypeMap:
        """Return the types that hold in the branch where `test` has given `outcome`."""
        return narrowing.narrow(self, test, outcome)

    def narrow_to_classes(self, value: Value, classes: Value, outcome: bool = True) -> Value:
        """Return the type of `value` where `isinstance(value, classes)` has given `outcome`."""
        return narrowing.to_classes(self.program, value, classes, outcome)

    def _name(self, node: cst.Name, usage: Usage) -> Value:
        self.observer.name(node.value)
        if usage is Usage.PASSED:
            self.forget_emptiness(node)
        if node.value in self.known:
            return self.known[node.value]
        return self.inference.value_of(self.program.resolve(self.scope, node.value))

    def _boolean_operation(self, node: cst.BooleanOperation, usage: Usage) -> Value:
        is_and = isinstance(node.operator, cst.And)
        left = self.value(node.left, usage)
        if flag_truth(self, node) is not None:  # The right operand is for other releases.
            return left
        with self.observer.branch(self.static_truth(node.left) or left, is_and):
            right = self.fork(self.narrow(node.left, is_and)).value(node.right, usage)
        if usage is Usage.OPERAND:
            # In a test only the truth matters, so a list that stays empty counts as False.
            if self.static_truth(node.left) == ALWAYS_FALSE:
                left = ALWAYS_FALSE
            if self.static_truth(node.right) == ALWAYS_FALSE:
                right = ALWAYS_FALSE
        return reachability.combined(left, right, is_and)

    def _conditional(self, node: cst.IfExp, usage: Usage) -> Value:
        if (truth := flag_truth(self, node.test)) is not None:
            return self.value(node.body if truth else node.orelse, usage)
        test, results = self.condition(node.test), {}
        for outcome, branch in ((True, node.body), (False, node.orelse)):
            with self.observer.branch(test, outcome):
                results[outcome] = self.fork(self.narrow(node.test, outcome)).value(branch, usage)
        if isinstance(test, StaticCondition) and test.holds is not None:
            return reachability.as_static_condition(results[test.holds])
        return union(results.values())

    def _comparison(self, node: cst.Comparison) -> Value:
        sides = [self.value(node.left, Usage.OPERAND)]
        for each in node.comparisons:
            sides.append(self.value(each.comparator, Usage.OPERAND))
            self.apply_operator(each.operator, *sides[-2:])
        if not (plugin := self.inference.plugin):
            return SCALAR
        if REFLECTION in sides:  # An example is `"mode" in inspect.signature(f).parameters`.
            return TRUTH_UNKNOWN
        return (
            plugin.version_tests.of_comparison(self.scope, node)
            or reachability.compared_with_none(node, self.static_truth(node.left) or sides[0])
            or SCALAR
        )

    def _other(self, node: cst.BaseExpression) -> Value:
        """Evaluate a number, a string, a `yield`, or a unary or binary operation."""
        usage = Usage.PASSED if isinstance(node, cst.Yield) else Usage.OPERAND
        operands = [self.value(operand, usage) for operand in child_expressions(node)]
        if isinstance(node, (cst.Integer, cst.Float)):
            return NUMBER
        if isinstance(node, cst.Yield):
            if isinstance(node.value, cst.From):
                self.iterate(operands[0])
            return None
        if isinstance(node, cst.UnaryOperation):
            self.apply_operator(node.operator, operands[0])
            if isinstance(node.operator, cst.Not):
                negated = reachability.negated(self.static_truth(node.expression) or operands[0])
                return negated or SCALAR
        if isinstance(node, cst.BinaryOperation):
            self.apply_operator(node.operator, *operands)
            if all(isinstance(o, Class) for operand in operands for o in union_items(operand)):
                return union(operands)  # This is a union of types, as in `isinstance(x, A | B)`.
            kept = [o for o in operands if isinstance(o, (CollectionValue, MappingValue, Untyped))]
            return union(kept) if kept else OBJECT
        return SCALAR
