"""Evaluates an expression to what is known about it, telling an observer what it touches."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

import libcst as cst

from ucm_adapt.check.findings import Severity, severity_of
from ucm_adapt.check.resolve.names.constructors import tuple_fields
from ucm_adapt.check.resolve.names.definitions import (
    Class,
    Definition,
    Function,
    Module,
    Scope,
    Variable,
)
from ucm_adapt.check.resolve.names.program import Foreign, Missing, Referent
from ucm_adapt.check.resolve.types import operations, reachability, values
from ucm_adapt.check.resolve.types.annotations import described
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.resolve.types.operations import Operation
from ucm_adapt.check.resolve.types.values import (
    NONE,
    NUMBER,
    PLAIN,
    SCALAR,
    Collection,
    Fact,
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
from ucm_adapt.check.source.syntax import dotted, literal, operands, string

Known = dict[str, Value]  # by name, or by dotted path where `isinstance` has narrowed one

_VARIANT = "ucm_adapt.compat.matrix:variant"
_STEPS_A_NODE = 4  # with its parsing
_COPIES_A_STEP = 25  # entries of `known`
_REFLECTION = {"builtins.dir", "builtins.vars", "dataclasses.fields", "inspect.signature"}
_REFLECTION |= {"inspect.getfullargspec"}
_REFLECTED = {"__dataclass_fields__", "__annotations__", "__code__", "__dict__", "_fields"}
_DESCRIPTION = Foreign("<description>")  # of something of the engine's, got by reflection


class Usage(Enum):
    """What becomes of an expression's value."""

    PASSED = auto()  # assigned, returned or given as an argument
    OPERAND = auto()  # tested, compared, indexed or iterated over
    CALLED = auto()
    CALLBACK = auto()  # assigned to something that is annotated as a Callable
    AWAITED = auto()
    STORED = auto()  # it is the target of an assignment
    DELETED = auto()
    KEY = auto()  # it is a key of a TypedDict
    PROBED = auto()  # by `hasattr`, or `getattr` with a default


class Given(NamedTuple):
    """The values of a call's arguments."""

    positional: list[Value]
    keywords: Mapping[str, Value]


class Observer:
    """Hears of each use as it is evaluated. This one, for inference alone, ignores them."""

    def name(self, name: str) -> None: ...

    def attribute(
        self, name: str, lookups: Sequence[tuple[Value, Referent | None]], usage: Usage
    ) -> None:
        """With each thing that the owner may be, and what the name is in that."""

    def call(self, callees: Sequence[Value], node: cst.Call, given: Given, usage: Usage) -> None:
        """With each thing that the callee may be."""

    def operation(self, value: Value, operation: Operation) -> None: ...

    def branch(self, test: Value, outcome: bool) -> contextlib.AbstractContextManager[None]:
        """Around what is evaluated only on that outcome of a test."""
        return contextlib.nullcontext()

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
        self.program.budget.spend(len(self.known) / _COPIES_A_STEP)
        return Evaluator(self.inference, self.scope, self.known | (facts or {}), self.observer)

    def value(self, node: cst.BaseExpression, usage: Usage = Usage.PASSED) -> Value:
        self.program.budget.spend(_STEPS_A_NODE)
        if isinstance(node, cst.Name):
            self.observer.name(node.value)
            if usage is Usage.PASSED:
                self._may_be_filled(node)
            if node.value in self.known:
                return self.known[node.value]
            return self.inference.value_of(self.program.resolve(self.scope, node.value))
        if isinstance(node, cst.Attribute):
            found = self.attribute(self.value(node.value, Usage.OPERAND), node.attr.value, usage)
            path = dotted(node) or ""
            self.program.budget.spend(path.count(".") / _COPIES_A_STEP * _STEPS_A_NODE)
            return self.known.get(path, found)
        if isinstance(node, cst.Call):
            return values.bounded(self._call(node, usage))
        if isinstance(node, cst.Subscript):
            return self._subscript(node, usage)
        if isinstance(node, cst.BooleanOperation):
            is_and = isinstance(node.operator, cst.And)
            left = self.value(node.left, usage)
            with self.observer.branch(self.present(node.left) or left, is_and):
                right = self.fork(self.narrowed(node.left, is_and)).value(node.right, usage)
            if usage is Usage.OPERAND:
                left, right = (
                    Fact(False) if self.present(side) == Fact(False) else value
                    for side, value in ((node.left, left), (node.right, right))
                )
            return values.bounded(reachability.combined(left, right, is_and))
        if isinstance(node, cst.IfExp):
            return values.bounded(self._choice(node, usage))
        if isinstance(node, cst.Comparison):
            return self._comparison(node)
        if isinstance(node, cst.NamedExpr):
            return self.bind(node.target, self.value(node.value, usage))
        if isinstance(node, cst.Await):
            awaited = self.value(node.expression, Usage.AWAITED)
            self.observer.operation(awaited, operations.AWAITING)
            return values.resolved(awaited)
        if isinstance(node, cst.Lambda):
            return self._lambda(node, None)
        return values.bounded(self._literal(node))

    def test(self, node: cst.BaseExpression) -> Value:
        """Evaluates a condition."""
        value = self.value(node, Usage.OPERAND)
        return self.present(node) or value

    def present(self, node: cst.BaseExpression) -> Fact | None:
        """What the release settles about a value's truth, where its type does not show that.

        A `getattr` with a default may find a function, and a list may stay empty on this release.
        """
        if not self.inference.plugin:
            return None
        if isinstance(node, cst.Name):
            return reachability.fact_of(self.known.get(reachability.truth_of(node.value)))
        if isinstance(node, cst.Call) and dotted(node.func) == "getattr" and len(node.args) == 3:
            found = self._quiet().value(node)
            if isinstance(found, (Class, Function, Method)):
                return Fact(True)
        return None

    def each(self, value: Value, asynchronous: bool = False) -> Value:
        """What a loop over the value gives."""
        loop = operations.ASYNC_ITERATION if asynchronous else operations.ITERATION
        self.observer.operation(value, loop)
        return element(self._as_container(value))

    def entered(self, manager: Value, asynchronous: bool) -> Value:
        """What `with` makes of the value."""
        entry = operations.ASYNC_CONTEXT if asynchronous else operations.CONTEXT
        self.observer.operation(manager, entry)
        return values.resolved(self.special(manager, entry.methods[0]) or manager)

    def operate(self, operator: cst.CSTNode, left: Value, right: Value = None) -> None:
        for value, operation in operations.by_operator(operator, left, right):
            self.observer.operation(value, operation)

    def bind(self, target: cst.BaseExpression, value: Value) -> Value:
        if isinstance(target, (cst.Tuple, cst.List)):
            unpacking = operations.unpacking(target.elements)
            self.observer.operation(value, unpacking)
            container, from_end = self._as_container(value), 0
            for index, part in enumerate(target.elements):
                if isinstance(part, cst.StarredElement):
                    from_end, place = len(target.elements), None
                else:
                    place = index - from_end
                piece = _unpacked(container, place)
                self.bind(part.value, piece if isinstance(part, cst.Element) else Collection(piece))
            return value
        path = dotted(target) or ""
        if path in self.known or "." in path:
            self.program.budget.spend(len(self.known) / _COPIES_A_STEP)
            prefix = f"{path}."
            for stale in [key for key in self.known if key == path or key.startswith(prefix)]:
                del self.known[stale]
        if isinstance(target, cst.Name):
            self.known[target.value] = value
        else:
            self.value(target, Usage.STORED)
        return value

    def narrowed(self, test: cst.BaseExpression, outcome: bool) -> Known:
        """What the `isinstance` calls in a test show, given how it came out."""
        self.program.budget.spend()
        if isinstance(test, cst.Comparison) and (measured := _argument_of("len", test.left)):
            # Code that tests a tuple's length is prepared for another than the annotated one.
            value = self._quiet().value(measured)
            if any(isinstance(option, Row) for option in options(value)):
                return {dotted(measured) or "": values.declared_by(value, None)}
        if isinstance(test, cst.Name) and isinstance(self.scope, Function):
            return self._narrowed_by_flag(test.value, outcome)
        if isinstance(test, cst.Comparison) and (subject := _argument_of("type", test.left)):
            sign, other = test.comparisons[0].operator, test.comparisons[0].comparator
            if isinstance(sign, (cst.Is, cst.Equal, cst.In)) == outcome:
                return {dotted(subject) or "": self.instances(None, self._quiet().value(other))}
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
                quiet = self._quiet()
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
        if self.inference.plugin and name in _REFLECTED and self._is_engines(owner):
            return _DESCRIPTION
        if owner == _DESCRIPTION:
            return owner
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

    def _narrowed_by_flag(self, name: str, outcome: bool) -> Known:
        """For `flag = isinstance(…)`, if nothing else is assigned to the flag."""
        match self.scope.lookup(name):
            case [Variable(value=cst.Call() as test)]:
                return self.narrowed(test, outcome)
        return {}

    def _may_be_filled(self, node: cst.BaseExpression) -> None:
        if self.inference.plugin and isinstance(node, cst.Name):
            key = reachability.truth_of(node.value)
            if self.known.get(key) in (NONE, Fact(False)):
                del self.known[key]

    def _quiet(self) -> Evaluator:
        """For an expression that the observer has heard of already."""
        return Evaluator(self.inference, self.scope, self.fork().known, Observer())

    def _is_engines(self, value: Value) -> bool:
        value = value.function if isinstance(value, Method) else value
        value = value.cls if isinstance(value, Instance) else value
        return isinstance(value, Definition) and self.program.in_engine(value)

    def _as_container(self, value: Value) -> Value:
        """The value, with each named tuple and iterable object as the container that it acts as."""
        containers = []
        for option in options(value):
            if isinstance(option, Instance) and (fields := tuple_fields(self.program, option.cls)):
                option = Row(tuple(map(self.inference.value_of, fields)))
            elif isinstance(option, Instance):
                iterator = self.special(option, "__iter__")
                option = iterator if isinstance(iterator, Collection) else None
            containers.append(option)
        return either(containers)

    def _choice(self, node: cst.IfExp, usage: Usage) -> Value:
        test, arms = self.test(node.test), {}
        for outcome, arm in ((True, node.body), (False, node.orelse)):
            with self.observer.branch(test, outcome):
                arms[outcome] = self.fork(self.narrowed(node.test, outcome)).value(arm, usage)
        if isinstance(test, Fact) and test.holds is not None:
            return reachability.settled(arms[test.holds])
        return either(arms.values())

    def _comparison(self, node: cst.Comparison) -> Value:
        sides = [self.value(node.left, Usage.OPERAND)]
        for each in node.comparisons:
            sides.append(self.value(each.comparator, Usage.OPERAND))
            self.operate(each.operator, *sides[-2:])
        if not (plugin := self.inference.plugin):
            return SCALAR
        if _DESCRIPTION in sides:
            return Fact(None)
        return (
            plugin.versions.of_comparison(self.scope, node)
            or reachability.compared_with_none(node, self.present(node.left) or sides[0])
            or SCALAR
        )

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
            self.observer.operation(callee, operations.CALL)
        given = self._arguments(node, callee)
        result = self._called(node, owner, name, callee, given, usage)
        plugin = self.inference.plugin
        return (plugin and plugin.versions.of_call(self.scope, node)) or result

    def _called(
        self, node: cst.Call, owner: Value, name: str, callee: Value, given: Given, usage: Usage
    ) -> Value:
        arguments = given.positional
        if isinstance(node.func, cst.Attribute):
            receiver = node.func.value
            only_reads = name in ("get", "items", "keys", "values") and len(node.args) < 2
            if only_reads and Fact(False) in (owner, self.present(receiver)):
                return Fact(False)
            self._may_be_filled(receiver)
            if isinstance(owner, Fact) and (path := dotted(receiver)):
                self.known[path] = None
        containers = [o for o in options(owner) if isinstance(o, (Collection, Table, Row))]
        if containers and isinstance(node.func, cst.Attribute):
            path = dotted(node.func.value) or ""
            if name in ("append", "add") and path in self.known:
                self.known[path] = Collection(either([element(owner), *arguments]))
            return either(values.container_method(container, name) for container in containers)
        if isinstance(callee, Foreign):
            return self._foreign_call(callee.name, node, given)
        if isinstance(callee, Function) and callee.symbol == _VARIANT:
            return self._variant(node, arguments)
        constructs = isinstance(owner, Instance) and owner.via_super and name == "__init__"
        self.observer.call([owner] if constructs else options(callee), node, given, usage)
        result = either(map(self._result, options(callee)))
        # As in `supports_keyword(function, "name")`.
        reflects = len(arguments) == len(node.args) == 2 and string(node.args[1].value)
        if self.inference.plugin and reflects and result == NUMBER:
            is_callable = isinstance(arguments[0], (Class, Function, Method))
            return Fact(None) if is_callable and self._is_engines(arguments[0]) else result
        return result

    def _arguments(self, node: cst.Call, callee: Value) -> Given:
        schedules = isinstance(callee, Foreign) and callee.name.startswith("asyncio.")
        positional: list[Value] = []
        keywords = {}
        for argument in node.args:
            if isinstance(argument.value, cst.Lambda) and dotted(argument.keyword or node) == "key":
                self._lambda(argument.value, element(positional[0]) if positional else None)
                continue
            value = self.value(argument.value, Usage.AWAITED if schedules else Usage.PASSED)
            if argument.keyword:
                keywords[argument.keyword.value] = value
            elif argument.star == "**":
                self.observer.operation(value, operations.KEYWORDS)
            else:
                positional.append(self.each(value) if argument.star else value)
        return Given(positional, keywords)

    def _result(self, callee: Value) -> Value:
        match callee:
            case Class():
                return Instance(callee)
            case Function():
                return self.inference.result_of(callee)
            case Method(function) | Wrapped(function):
                return self.inference.result_of(function)
        return PLAIN if isinstance(callee, Foreign) else None

    def _foreign_call(self, name: str, node: cst.Call, given: Given) -> Value:
        arguments = given.positional
        if not any(argument.star for argument in node.args):
            for value, operation in operations.by_function(name, arguments):
                self.observer.operation(value, operation)
        if name == "dataclasses.replace" and arguments:
            for keyword in given.keywords:
                self.attribute(arguments[0], keyword, Usage.CALLBACK)
        if self.inference.plugin and arguments:
            if name in _REFLECTION and self._is_engines(arguments[0]):
                return _DESCRIPTION
            if name in ("builtins.bool", "builtins.callable"):
                return (
                    self.present(node.args[0].value) or reachability.fact_of(arguments[0]) or PLAIN
                )
        if _DESCRIPTION in (Foreign(name), *arguments):
            return _DESCRIPTION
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
            exists = self._exists(arguments[0], attribute) if probes else None
            if name == "builtins.hasattr":
                return exists or SCALAR
            if exists == Fact(False):
                return reachability.settled(arguments[2])
            return either([found, *arguments[2:]])
        if name == _VARIANT.replace(":", "."):
            return self._variant(node, arguments)
        return values.builtin_result(name, arguments)

    def _exists(self, owner: Value, name: str) -> Fact | None:
        """What a plugin's test for an attribute of the engine's finds on this release."""
        if not self.inference.plugin:
            return None
        found = [self._lookup(option, name) for option in options(owner)]
        if all(isinstance(f, Missing) and severity_of(f.kind) is Severity.BROKEN for f in found):
            return Fact(False)
        defined = all(isinstance(f, Definition) and self.program.in_engine(f) for f in found)
        return Fact(True) if defined else None

    def _variant(self, node: cst.Call, arguments: list[Value]) -> Value:
        if not node.args or string(node.args[0].value) != self.program.engine:
            return None
        functions = (a.function if isinstance(a, Method) else a for a in arguments[1:])
        candidates = {f.name: f for f in functions if isinstance(f, (Function, Class))}
        chosen = [name for name in candidates if name in self.inference.variants]
        self.observer.variant(list(candidates), chosen)
        return either(candidates[name] for name in chosen)

    def _subscript(self, node: cst.Subscript, usage: Usage) -> Value:
        container = self.value(node.value, Usage.OPERAND)
        for part in node.slice:
            for operand in operands(part):
                self.value(operand, Usage.OPERAND)
        if usage is Usage.STORED:
            self._may_be_filled(node.value)
        first = node.slice[0].slice
        key = (
            literal(first.value) if isinstance(first, cst.Index) and len(node.slice) == 1 else None
        )
        access = {Usage.STORED: operations.ITEM_WRITE, Usage.DELETED: operations.ITEM_DELETION}
        self.observer.operation(
            container, replace(access.get(usage, operations.ITEM_READ), key=key)
        )
        if isinstance(container, Class):
            return container
        if isinstance(container, Instance):
            is_dict = Foreign("typing.TypedDict") in self.program.ancestry(container.cls)
            if is_dict and isinstance(key, str) and usage is not Usage.STORED:
                return self.attribute(container, key, Usage.KEY)
            if not tuple_fields(self.program, container.cls):
                return self.special(container, "__getitem__")
            container = self._as_container(container)
        if not isinstance(first, cst.Index):
            return Collection(element(container)) if isinstance(container, Row) else container
        return values.item(container, key if isinstance(key, int) else None)

    def _lambda(self, node: cst.Lambda, argument: Value) -> Value:
        names = (p.name.value for p in (*node.params.params, *node.params.kwonly_params))
        self.fork(dict.fromkeys(names, argument)).value(node.body)
        return values.CALLABLE

    def _literal(self, node: cst.BaseExpression) -> Value:
        if isinstance(node, (cst.BaseSimpleComp, cst.DictComp)):
            with contextlib.ExitStack() as branches:
                inner = self._looping(node.for_in, branches)
                if isinstance(node, cst.DictComp):
                    return Table(inner.value(node.key), inner.value(node.value))
                return Collection(inner.value(node.elt))
        if isinstance(node, (cst.Tuple, cst.List, cst.Set)):
            parts = [(self.value(e.value), isinstance(e, cst.Element)) for e in node.elements]
            if isinstance(node, cst.Tuple) and parts and all(single for _, single in parts):
                return Row(tuple(value for value, _ in parts))
            return Collection(
                either([NONE, *(v if single else self.each(v) for v, single in parts)])
            )
        if isinstance(node, cst.Dict):
            tables = [
                Table(self.value(e.key), self.value(e.value))
                if isinstance(e, cst.DictElement)
                else self.value(e.value)
                for e in node.elements
            ]
            for table in tables:
                self.observer.operation(table, operations.KEYWORDS)
            stored = either([NONE, *map(values.item, tables)])
            return Table(either([NONE, *map(element, tables)]), stored)
        usage = Usage.PASSED if isinstance(node, cst.Yield) else Usage.OPERAND
        sides = [self.value(operand, usage) for operand in operands(node)]
        if isinstance(node, (cst.Integer, cst.Float)):
            return NUMBER
        if isinstance(node, cst.Yield) and isinstance(node.value, cst.From):
            self.each(sides[0])
        if isinstance(node, cst.UnaryOperation):
            self.operate(node.operator, sides[0])
            if isinstance(node.operator, cst.Not):
                return reachability.negated(self.present(node.expression) or sides[0]) or SCALAR
        if isinstance(node, cst.BinaryOperation):
            self.operate(node.operator, *sides)
            if all(isinstance(o, Class) for side in sides for o in options(side)):
                return either(sides)
            kept = [side for side in sides if isinstance(side, (Collection, Table, Untyped))]
            return either(kept) if kept else PLAIN
        return None if isinstance(node, cst.Yield) else SCALAR

    def _looping(self, clause: cst.CompFor | None, branches: contextlib.ExitStack) -> Evaluator:
        inner = self.fork()
        while clause:
            iterable = inner.value(clause.iter, Usage.OPERAND)
            branches.enter_context(self.observer.branch(iterable, True))
            inner.bind(clause.target, inner.each(iterable, bool(clause.asynchronous)))
            for condition in clause.ifs:
                branches.enter_context(self.observer.branch(inner.test(condition.test), True))
                inner.known |= inner.narrowed(condition.test, True)
            clause = clause.inner_for_in
        return inner


def _unpacked(container: Value, place: int | None) -> Value:
    """Unpacking a mapping gives its keys."""
    return either(
        values.item(option, place) if isinstance(option, Row) else element(option)
        for option in options(container)
    )


def _argument_of(function: str, node: cst.BaseExpression) -> cst.BaseExpression | None:
    """The `a.b` of `function(a.b)`."""
    if isinstance(node, cst.Call) and dotted(node.func) == function and node.args:
        return node.args[0].value if dotted(node.args[0].value) else None
    return None
