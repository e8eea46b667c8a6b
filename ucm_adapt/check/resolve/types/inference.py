"""The value that a definition stands for: its annotation, or else what is assigned or returned."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import libcst as cst

from ucm_adapt.check.findings import Severity, severity_of
from ucm_adapt.check.resolve.names.definitions import (
    Class,
    Definition,
    Function,
    Import,
    Module,
    Scope,
    Variable,
)
from ucm_adapt.check.resolve.names.program import Foreign, Missing, Program, Referent
from ucm_adapt.check.resolve.types import reachability
from ucm_adapt.check.resolve.types.annotations import described, type_arguments
from ucm_adapt.check.resolve.types.values import (
    FALSE,
    NONE,
    NUMBER,
    TRUE,
    Collection,
    Deferred,
    Fact,
    Instance,
    Method,
    Row,
    Table,
    Untyped,
    Value,
    bounded,
    declared_by,
    either,
    element,
    item,
    options,
)
from ucm_adapt.check.resolve.types.version_tests import Versions
from ucm_adapt.check.source.files import within
from ucm_adapt.check.source.outline import Statement


@dataclass(frozen=True)
class PluginContext:
    """What it takes to follow a plugin's tests of the release. Our own code has none."""

    versions: Versions
    is_set_once: Callable[[str], bool]


class Inference:
    def __init__(
        self,
        program: Program,
        evaluate: Callable[[Inference, Scope, cst.BaseExpression], Value],
        variants: Iterable[str],
        plugin: PluginContext | None = None,
    ) -> None:
        self.program = program
        self.variants = frozenset(variants)  # those that the matrix selects for this release
        self.plugin = plugin
        self._evaluate = evaluate
        self._type_arguments: dict[Class, dict[Class, Class]] = {}
        self._settled: dict[tuple[Scope | None, str, object], Value] = {}

    def value_of(self, found: Referent | None) -> Value:
        if isinstance(found, Variable):
            return self._once(found, lambda: self._stored(found))
        return found if isinstance(found, (Module, Class, Function, Foreign)) else None

    def member_of(self, owner: Class | Instance, member: Referent | None) -> Value:
        cls = owner.cls if isinstance(owner, Instance) else owner
        if isinstance(member, Function):
            if member.is_property:
                return self._specialised(cls, self.result_of(member))
            on_instance = isinstance(owner, Instance) and member.has_receiver
            if on_instance or "classmethod" in member.decorators:
                return Method(member, cls, isinstance(owner, Instance) and owner.via_super)
        elif isinstance(member, Variable) and member.scope is cls and self._is_enum(cls):
            return Instance(cls)
        return self._specialised(cls, self.value_of(member))

    def result_of(self, function: Function) -> Value:
        return self._once(function, lambda: self._returned(function))

    def _once(self, definition: Definition, infer: Callable[[], Value]) -> Value:
        key = (definition.parent, definition.name, definition.statement)
        if key not in self._settled:
            self._settled[key] = NONE  # what `x = x or y` finds: it adds nothing to `y`
            try:
                value = bounded(infer())
            finally:
                del self._settled[key]
            if value is None and self.program.in_engine(definition):
                value = Untyped(definition.symbol)
            self._settled[key] = value
        return self._settled[key]

    def _stored(self, variable: Variable) -> Value:
        scope, owner = variable.scope, variable.parent
        if variable.annotation:
            declared = self._declared(variable, scope, variable.annotation)
            is_flag = declared == NUMBER and variable.value and not isinstance(owner, Class)
            if self.plugin and is_flag and owner and not self.program.in_engine(variable):
                return reachability.fact_of(self._assigned(owner.lookup(variable.name))) or declared
            return declared
        if isinstance(scope, Function) and variable.statement is scope.statement:
            return self._receiver(scope) if variable.name in scope.signature.names[:1] else None
        assert owner
        if not isinstance(owner, Class):
            return self._assigned(owner.lookup(variable.name))
        bindings = [d for cls in self.program.classes(owner) for d in cls.members(variable.name)]
        if self.plugin and not self.program.in_engine(owner):
            # A plugin may put an object of its own where the base declares another.
            own = self._assigned(owner.members(variable.name))
            if any(map(self._is_plugins_own, options(own))):
                return own
            is_off = own == FALSE and len(bindings) == 1 and isinstance(scope, Function)
            if is_off and self.plugin.is_set_once(variable.name):
                return Fact(False)
        annotated = next((d for d in bindings if isinstance(d, Variable) and d.annotation), None)
        return self.value_of(annotated) if annotated else self._assigned(bindings)

    def _declared(
        self, definition: Definition, scope: Scope, annotation: cst.BaseExpression
    ) -> Value:
        value = described(self.program, scope, annotation)
        return (
            declared_by(value, definition.symbol) if self.program.in_engine(definition) else value
        )

    def _assigned(self, bindings: list[Definition]) -> Value:
        self.program.budget.spend(len(bindings))
        variables = [d for d in bindings if isinstance(d, Variable)]
        values = {d: self._evaluate(self, d.scope, d.value) if d.value else None for d in variables}
        is_flag = len(bindings) > 1 and any(v in (TRUE, FALSE, NONE) for v in values.values())
        if self.plugin and is_flag and not self.program.in_engine(variables[0]):
            runs = {d: self._runs(d.scope, d.statement) for d in variables}
            if Fact(None) in runs.values() and all(v in (TRUE, FALSE) for v in values.values()):
                return Fact(None)
            if any(fact and fact.holds is not None for fact in runs.values()):
                chosen = [d for d in variables if runs[d] != Fact(False)]
                if chosen and runs[chosen[-1]] and chosen[-1].scope is chosen[-1].parent:
                    chosen = chosen[-1:] if runs[chosen[-1]] == Fact(True) else chosen
                return reachability.settled(either(values[d] for d in chosen))
        return either(values.values())

    def _runs(self, scope: Scope, statement: Statement) -> Fact | None:
        """What the release settles about whether a statement runs."""
        self.program.budget.spend(len(scope.statements))
        facts: list[Value] = []
        for *earlier, clause in reachability.enclosing(scope.body, statement):
            first = [*earlier, clause][0]
            if first.keyword == "try" and clause.keyword != "finally":
                works = self._imports_work(scope, first)
                facts.append(reachability.negated(works) if clause.keyword == "except" else works)
            elif first.keyword == "if":
                facts += (reachability.negated(self._test(scope, each)) for each in earlier)
                facts += [] if clause.keyword == "else" else [self._test(scope, clause)]
        if not facts:
            return None
        both = functools.partial(reachability.combined, is_and=True)
        return reachability.fact_of(functools.reduce(both, facts))

    def _test(self, scope: Scope, clause: Statement) -> Value:
        node = clause.node
        return self._evaluate(self, scope, node.test) if isinstance(node, cst.If) else None

    def _imports_work(self, scope: Scope, attempt: Statement) -> Fact | None:
        imports = (d for s in attempt.body for d in scope.defined_by(s) if isinstance(d, Import))
        found = [self.program.follow(d) for d in imports if within(d.source, self.program.engine)]
        gone = [each for each in found if isinstance(each, Missing)]
        if any(severity_of(each.kind) is Severity.UNDECIDED for each in gone):
            return Fact(None)
        return Fact(not gone) if found else None

    def _is_plugins_own(self, value: Value) -> bool:
        if isinstance(value, (Collection, Table)):
            return isinstance(item(value), Row) or self._is_plugins_own(item(value))
        return isinstance(value, Instance) and not self.program.in_engine(value.cls)

    def _specialised(self, cls: Class, value: Value) -> Value:
        """In a subclass of `Base[Ours]`, what the base types by its variable is an `Ours`."""
        if cls not in self._type_arguments:
            self._type_arguments[cls] = type_arguments(self.program, cls)
        if not (given := self._type_arguments[cls]):
            return value
        return either(
            Instance(given.get(option.cls, option.cls))
            if isinstance(option, Instance)
            else given.get(option, option)
            if isinstance(option, Class)
            else option
            for option in options(value)
        )

    def _receiver(self, method: Function) -> Value:
        if not (method.has_receiver and isinstance(method.parent, Class)):
            return None
        takes_class = "classmethod" in method.decorators or method.name == "__new__"
        return method.parent if takes_class else Instance(method.parent)

    def _returned(self, function: Function) -> Value:
        result = self._result(function)
        if result is None and self.program.in_engine(function):
            result = Untyped(function.symbol)
        if function.decorators & {"contextmanager", "asynccontextmanager"}:
            return Deferred(element(result))
        if function.is_async and not function.is_generator:
            return Deferred(result)
        return result

    def _result(self, function: Function) -> Value:
        if function.node.returns:
            declared = self._declared(function, function, function.node.returns.annotation)
            if declared == NONE and self.program.in_engine(function):
                return replace(NONE, origin=function.symbol)
            # A plugin's `-> bool` would hide that its function is a test of the release.
            if declared != NUMBER or not self.plugin or self.program.in_engine(function):
                return declared
            return reachability.fact_of(self._inferred(function)) or declared
        return self._inferred(function)

    def _inferred(self, function: Function) -> Value:
        returns = (s.node for s in function.statements if s.keyword == "return")
        values = (node.value for node in returns if isinstance(node, cst.Return) and node.value)
        return either(self._evaluate(self, function, value) for value in values)

    def _is_enum(self, cls: Class) -> bool:
        bases = self.program.ancestry(cls)
        return any(isinstance(base, Foreign) and base.name.startswith("enum.") for base in bases)
