"""Evaluates an expression to what is known about it, telling an observer what it touches."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from enum import Enum, auto

import libcst as cst

from ucm_adapt.check import values
from ucm_adapt.check.annotations import described
from ucm_adapt.check.definitions import Class, Definition, Function, Module, Scope
from ucm_adapt.check.inference import Inference
from ucm_adapt.check.program import Foreign, Referent
from ucm_adapt.check.syntax import dotted, operands, string
from ucm_adapt.check.values import (
    NONE,
    PLAIN,
    SCALAR,
    Collection,
    Instance,
    Method,
    Row,
    Table,
    Untyped,
    Value,
    Wrapped,
    either,
    element,
    options,
)

Known = dict[str, Value]  # by name, or by dotted path where `isinstance` has narrowed one

_VARIANT = "ucm_adapt.compat.matrix:variant"


class Usage(Enum):
    """What becomes of an expression's value."""

    PASSED = auto()  # assigned, returned or given as an argument
    OPERAND = auto()  # tested, compared, indexed or iterated over
    CALLED = auto()
    CALLBACK = auto()  # assigned to something that is annotated as a Callable
    AWAITED = auto()
    STORED = auto()  # it is the target of an assignment
    PROBED = auto()  # by `hasattr`, or `getattr` with a default


class Observer:
    """Hears of each use as it is evaluated. This one, for inference alone, ignores them."""

    def name(self, name: str) -> None: ...

    def attribute(
        self, name: str, lookups: Sequence[tuple[Value, Referent | None]], usage: Usage
    ) -> None:
        """With each thing that the owner may be, and what the name is in that."""

    def call(self, callee: Value, node: cst.Call, given: Sequence[Value], usage: Usage) -> None:
        """`given` has the values of the positional arguments."""

    def variant(self, candidates: Sequence[str], chosen: Sequence[str]) -> None: ...


def evaluate(inference: Inference, scope: Scope, node: cst.BaseExpression) -> Value:
    return Evaluator(inference, scope, {}, Observer()).value(node)


class Evaluator:
    def __init__(
        self, inference: Inference, scope: Scope, known: Known, observer: Observer
    ) -> None:
        self.inference = inference
        self.program = inference.program
        self.scope = scope
        self.known = known
        self.observer = observer

    def fork(self, facts: Known | None = None) -> Evaluator:
        return Evaluator(self.inference, self.scope, self.known | (facts or {}), self.observer)

    def value(self, node: cst.BaseExpression, usage: Usage = Usage.PASSED) -> Value:
        if isinstance(node, cst.Name):
            self.observer.name(node.value)
            if node.value in self.known:
                return self.known[node.value]
            return self.inference.value_of(self.program.resolve(self.scope, node.value))
        if isinstance(node, cst.Attribute):
            found = self.attribute(self.value(node.value, Usage.OPERAND), node.attr.value, usage)
            return self.known.get(dotted(node) or "", found)
        if isinstance(node, cst.Call):
            return self._call(node, usage)
        if isinstance(node, cst.Subscript):
            return self._subscript(node)
        if isinstance(node, cst.BooleanOperation):
            left = self.value(node.left, usage)
            facts = self.narrowed(node.left, isinstance(node.operator, cst.And))
            return either([left, self.fork(facts).value(node.right, usage)])
        if isinstance(node, cst.IfExp):
            self.value(node.test, Usage.OPERAND)
            arms = ((True, node.body), (False, node.orelse))
            return either(self.fork(self.narrowed(node.test, t)).value(a, usage) for t, a in arms)
        if isinstance(node, cst.NamedExpr):
            return self.bind(node.target, self.value(node.value, usage))
        if isinstance(node, cst.Await):
            return self.value(node.expression, Usage.AWAITED)
        if isinstance(node, cst.Lambda):
            return self._lambda(node, None)
        return self._literal(node)

    def bind(self, target: cst.BaseExpression, value: Value) -> Value:
        if isinstance(target, (cst.Tuple, cst.List)):
            starred = any(isinstance(part, cst.StarredElement) for part in target.elements)
            for index, part in enumerate(target.elements):
                piece = values.item(value, None if starred else index)
                self.bind(part.value, piece if isinstance(part, cst.Element) else Collection(piece))
            return value
        if path := dotted(target):
            for stale in [key for key in self.known if f"{key}.".startswith(f"{path}.")]:
                del self.known[stale]
        if isinstance(target, cst.Name):
            self.known[target.value] = value
        else:
            self.value(target, Usage.STORED)
        return value

    def narrowed(self, test: cst.BaseExpression, outcome: bool) -> Known:
        """What the `isinstance` calls in a test show, given how it came out."""
        if isinstance(test, cst.UnaryOperation) and isinstance(test.operator, cst.Not):
            return self.narrowed(test.expression, not outcome)
        if isinstance(test, cst.BooleanOperation):
            left, right = self.narrowed(test.left, outcome), self.narrowed(test.right, outcome)
            if isinstance(test.operator, cst.And) == outcome:
                return left | right
            return {path: either([left[path], right[path]]) for path in left if path in right}
        if isinstance(test, cst.Call) and dotted(test.func) == "isinstance" and len(test.args) == 2:
            subject = test.args[0].value
            subject = subject.target if isinstance(subject, cst.NamedExpr) else subject
            if path := dotted(subject):
                quiet = Evaluator(self.inference, self.scope, dict(self.known), Observer())
                kinds = quiet.value(test.args[1].value)
                return {path: self.instances(quiet.value(subject), kinds, outcome)}
        return {}

    def instances(self, value: Value, kinds: Value, outcome: bool = True) -> Value:
        """What is left of a value that is, or is not, an instance of the classes in `kinds`."""
        # Code that tests the type is prepared for another than the annotated one.
        value = values.declared_by(value, None)
        classes = options(element(kinds) if isinstance(kinds, (Row, Collection)) else kinds)

        def belongs(option: Value, kind: Value) -> bool:
            if isinstance(option, Instance):
                return kind in self.program.ancestry(option.cls)
            return isinstance(option, (Collection, Table, Row)) and isinstance(kind, Foreign)

        if not outcome:
            return either(
                option
                for option in options(value)
                if not (isinstance(option, Instance) and any(belongs(option, k) for k in classes))
            )
        return either(
            option
            for kind in classes
            for option in [o for o in options(value) if belongs(o, kind)]
            or [Instance(kind) if isinstance(kind, Class) else kind and PLAIN]
        )

    def attribute(self, owner: Value, name: str, usage: Usage = Usage.PASSED) -> Value:
        lookups = [(option, self._lookup(option, name)) for option in options(owner)]
        self.observer.attribute(name, lookups, usage)
        return either(
            self.inference.member_of(option, found)
            if isinstance(option, (Class, Instance))
            else self.inference.value_of(found)
            for option, found in lookups
        )

    def special(self, owner: Value, name: str) -> Value:
        """What a method that Python calls for us returns, such as `__getitem__`."""
        method = self._lookup(owner, name) if isinstance(owner, Instance) else None
        return self.inference.result_of(method) if isinstance(method, Function) else None

    def _lookup(self, owner: Value, name: str) -> Referent | None:
        if isinstance(owner, Module):
            return self.program.export(owner, name)
        if isinstance(owner, Class):
            found = self.program.member(owner, name)
            of_metaclass = not isinstance(found, Definition) and hasattr(abc.ABCMeta, name)
            return Foreign(f"abc.ABCMeta.{name}") if of_metaclass else found
        if isinstance(owner, Instance):
            return self.program.member(owner.cls, name, inherited=owner.via_super)
        return Foreign(f"{owner.name}.{name}") if isinstance(owner, Foreign) else None

    def _call(self, node: cst.Call, usage: Usage) -> Value:
        if isinstance(node.func, cst.Attribute):
            owner, name = self.value(node.func.value, Usage.OPERAND), node.func.attr.value
            callee = self.attribute(owner, name, Usage.CALLED)
        else:
            owner, name, callee = None, "", self.value(node.func, Usage.CALLED)
        arguments = self._arguments(node, callee)
        containers = [o for o in options(owner) if isinstance(o, (Collection, Table, Row))]
        if containers and isinstance(node.func, cst.Attribute):
            path = dotted(node.func.value) or ""
            if name in ("append", "add") and path in self.known:
                self.known[path] = Collection(either([element(owner), *arguments]))
            return either(values.container_method(container, name) for container in containers)
        if isinstance(callee, Foreign):
            return self._foreign_call(callee.name, node, arguments)
        if isinstance(callee, Function) and callee.symbol == _VARIANT:
            return self._variant(node, arguments)
        for option in options(callee):
            if isinstance(owner, Instance) and owner.via_super and name == "__init__":
                self.observer.call(owner, node, arguments, usage)
            else:
                self.observer.call(option, node, arguments, usage)
        return either(map(self._result, options(callee)))

    def _arguments(self, node: cst.Call, callee: Value) -> list[Value]:
        """Evaluates them all, and returns the positional ones."""
        schedules = isinstance(callee, Foreign) and callee.name.startswith("asyncio.")
        positional: list[Value] = []
        for argument in node.args:
            if isinstance(argument.value, cst.Lambda) and dotted(argument.keyword or node) == "key":
                self._lambda(argument.value, element(positional[0]) if positional else None)
                continue
            value = self.value(argument.value, Usage.AWAITED if schedules else Usage.PASSED)
            if not argument.keyword and argument.star != "**":
                positional.append(element(value) if argument.star else value)
        return positional

    def _result(self, callee: Value) -> Value:
        match callee:
            case Class():
                return Instance(callee)
            case Function():
                return self.inference.result_of(callee)
            case Method(function) | Wrapped(function):
                return self.inference.result_of(function)
        return PLAIN if isinstance(callee, Foreign) else None

    def _foreign_call(self, name: str, node: cst.Call, arguments: list[Value]) -> Value:
        if name == "builtins.super":
            cls = arguments[0] if arguments else self.scope.parent
            return Instance(cls, via_super=True) if isinstance(cls, Class) else None
        if name == "typing.cast" and node.args:
            return described(self.program, self.scope, node.args[0].value)
        if name in ("builtins.getattr", "builtins.hasattr") and len(node.args) >= 2:
            attribute = string(node.args[1].value)
            probes = name == "builtins.hasattr" or len(arguments) > 2
            if attribute is None or not arguments:
                return None
            found = self.attribute(
                arguments[0], attribute, Usage.PROBED if probes else Usage.PASSED
            )
            return SCALAR if name == "builtins.hasattr" else either([found, *arguments[2:]])
        if name == _VARIANT.replace(":", "."):
            return self._variant(node, arguments)
        return values.builtin_result(name, arguments)

    def _variant(self, node: cst.Call, arguments: list[Value]) -> Value:
        if not node.args or string(node.args[0].value) != self.program.engine:
            return None
        functions = (a.function if isinstance(a, Method) else a for a in arguments[1:])
        candidates = {f.name: f for f in functions if isinstance(f, (Function, Class))}
        chosen = [name for name in candidates if name in self.inference.variants]
        self.observer.variant(list(candidates), chosen)
        return either(candidates[name] for name in chosen)

    def _subscript(self, node: cst.Subscript) -> Value:
        container = self.value(node.value, Usage.OPERAND)
        for part in node.slice:
            for operand in operands(part):
                self.value(operand, Usage.OPERAND)
        key = node.slice[0].slice
        if isinstance(container, Class):
            return container
        if isinstance(container, Instance):
            return self.special(container, "__getitem__")
        if not isinstance(key, cst.Index):
            return Collection(element(container)) if isinstance(container, Row) else container
        index = key.value.evaluated_value if isinstance(key.value, cst.Integer) else None
        return values.item(container, index)

    def _lambda(self, node: cst.Lambda, argument: Value) -> Value:
        names = (p.name.value for p in (*node.params.params, *node.params.kwonly_params))
        self.fork(dict.fromkeys(names, argument)).value(node.body)
        return values.CALLABLE

    def _literal(self, node: cst.BaseExpression) -> Value:
        if isinstance(node, (cst.BaseSimpleComp, cst.DictComp)):
            inner = self._looping(node.for_in)
            if isinstance(node, cst.DictComp):
                return Table(inner.value(node.key), inner.value(node.value))
            return Collection(inner.value(node.elt))
        if isinstance(node, (cst.Tuple, cst.List, cst.Set)):
            parts = [(self.value(e.value), isinstance(e, cst.Element)) for e in node.elements]
            if isinstance(node, cst.Tuple) and parts and all(single for _, single in parts):
                return Row(tuple(value for value, _ in parts))
            return Collection(either([NONE, *(v if single else element(v) for v, single in parts)]))
        if isinstance(node, cst.Dict):
            tables = [
                Table(self.value(e.key), self.value(e.value))
                if isinstance(e, cst.DictElement)
                else self.value(e.value)
                for e in node.elements
            ]
            stored = either([NONE, *map(values.item, tables)])
            return Table(either([NONE, *map(element, tables)]), stored)
        usage = Usage.PASSED if isinstance(node, cst.Yield) else Usage.OPERAND
        sides = [self.value(operand, usage) for operand in operands(node)]
        if isinstance(node, cst.BinaryOperation):
            if all(isinstance(o, Class) for side in sides for o in options(side)):
                return either(sides)
            kept = [side for side in sides if isinstance(side, (Collection, Table, Untyped))]
            return either(kept) if kept else PLAIN
        return None if isinstance(node, cst.Yield) else SCALAR

    def _looping(self, clause: cst.CompFor | None) -> Evaluator:
        inner = self.fork()
        while clause:
            inner.bind(clause.target, element(inner.value(clause.iter, Usage.OPERAND)))
            for condition in clause.ifs:
                inner.value(condition.test, Usage.OPERAND)
                inner.known |= inner.narrowed(condition.test, True)
            clause = clause.inner_for_in
        return inner
