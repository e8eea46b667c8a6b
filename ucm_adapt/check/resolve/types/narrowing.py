"""Type narrowing: what a test such as `isinstance(spec, MambaSpec)` shows in each branch."""

from __future__ import annotations

import libcst as cst

from ucm_adapt.check.resolve.names.definitions import Class, Function, Variable
from ucm_adapt.check.resolve.names.program import External, Program
from ucm_adapt.check.resolve.types.frame import Frame, TypeMap
from ucm_adapt.check.resolve.types.values import (
    OBJECT,
    CollectionValue,
    Instance,
    MappingValue,
    TupleValue,
    Value,
    element,
    mark_origin,
    union,
    union_items,
)
from ucm_adapt.check.source.syntax import dotted_name


def narrow(frame: Frame, test: cst.BaseExpression, outcome: bool) -> TypeMap:
    """Return the types that hold in the branch where `test` has given `outcome`."""
    frame.program.budget.spend()
    if isinstance(test, cst.Comparison):
        return _by_comparison(frame, test, outcome)
    if isinstance(test, cst.Name) and isinstance(frame.scope, Function):
        # After `flag = isinstance(…)`, the flag stands for the test if it is assigned only once.
        match frame.scope.lookup(test.value):
            case [Variable(value=cst.Call() as assigned)]:
                return narrow(frame, assigned, outcome)
    if isinstance(test, cst.UnaryOperation) and isinstance(test.operator, cst.Not):
        return narrow(frame, test.expression, not outcome)
    if isinstance(test, cst.BooleanOperation):
        left, right = narrow(frame, test.left, outcome), narrow(frame, test.right, outcome)
        # A true `and` and a false `or` tell the outcome of both sides.
        if isinstance(test.operator, cst.And) == outcome:
            return left | right
        return {path: union([left[path], right[path]]) for path in left if path in right}
    if (
        isinstance(test, cst.Call)
        and dotted_name(test.func) == "isinstance"
        and len(test.args) == 2
    ):
        subject = test.args[0].value
        subject = subject.target if isinstance(subject, cst.NamedExpr) else subject
        if path := dotted_name(subject):
            unobserved = frame.unobserved()
            classes = unobserved.value(test.args[1].value)
            return {path: to_classes(frame.program, unobserved.value(subject), classes, outcome)}
    return {}


def to_classes(program: Program, value: Value, classes: Value, outcome: bool = True) -> Value:
    """Return the type of `value` where `isinstance(value, classes)` has given `outcome`."""
    # Code that tests a type expects more than the annotated one, so the annotation is dropped.
    value = mark_origin(value, None)
    if isinstance(classes, (TupleValue, CollectionValue)):
        classes = element(classes)

    def is_instance(option: Value, cls: Value) -> bool:
        if isinstance(option, Instance):
            return cls in program.mro(option.cls)
        is_container = isinstance(option, (CollectionValue, MappingValue, TupleValue))
        return is_container and isinstance(cls, External)

    def is_ruled_out(option: Value) -> bool:
        return isinstance(option, Instance) and any(
            is_instance(option, cls) for cls in union_items(classes)
        )

    if not outcome:
        return union(option for option in union_items(value) if not is_ruled_out(option))
    narrowed: list[Value] = []
    for cls in union_items(classes):
        if matching := [option for option in union_items(value) if is_instance(option, cls)]:
            narrowed += matching
        elif isinstance(cls, Class):
            narrowed.append(Instance(cls))
        else:
            narrowed.append(OBJECT if cls else None)
    return union(narrowed)


def _by_comparison(frame: Frame, test: cst.Comparison, outcome: bool) -> TypeMap:
    """Narrow `x` by `len(x) == 3` or by `type(x) is Spec`."""
    if measured := _argument_of("len", test.left):
        # Code that tests a tuple's length expects more than the annotated length.
        value = frame.unobserved().value(measured)
        if any(isinstance(option, TupleValue) for option in union_items(value)):
            return {dotted_name(measured) or "": mark_origin(value, None)}
    if subject := _argument_of("type", test.left):
        first = test.comparisons[0]
        if isinstance(first.operator, (cst.Is, cst.Equal, cst.In)) == outcome:
            classes = frame.unobserved().value(first.comparator)
            return {dotted_name(subject) or "": to_classes(frame.program, None, classes)}
    return {}


def _argument_of(function: str, node: cst.BaseExpression) -> cst.BaseExpression | None:
    """Return the `a.b` of `function(a.b)`, or None for any other expression."""
    if isinstance(node, cst.Call) and dotted_name(node.func) == function and node.args:
        return node.args[0].value if dotted_name(node.args[0].value) else None
    return None
