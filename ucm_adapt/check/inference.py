"""The value that a definition stands for: its annotation, or else what is assigned or returned."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import libcst as cst

from ucm_adapt.check.annotations import described
from ucm_adapt.check.definitions import Class, Definition, Function, Module, Scope, Variable
from ucm_adapt.check.program import Foreign, Program, Referent
from ucm_adapt.check.values import (
    NONE,
    Instance,
    Method,
    Untyped,
    Value,
    declared_by,
    either,
    element,
)


class Inference:
    def __init__(
        self,
        program: Program,
        evaluate: Callable[[Inference, Scope, cst.BaseExpression], Value],
        variants: Iterable[str],
    ) -> None:
        self.program = program
        self.variants = frozenset(variants)  # those that the matrix selects for this release
        self._evaluate = evaluate
        self._settled: dict[tuple[Scope | None, str, object], Value] = {}

    def value_of(self, found: Referent | None) -> Value:
        if isinstance(found, Variable):
            return self._once(found, lambda: self._stored(found))
        return found if isinstance(found, (Module, Class, Function, Foreign)) else None

    def member_of(self, owner: Class | Instance, member: Referent | None) -> Value:
        cls = owner.cls if isinstance(owner, Instance) else owner
        if isinstance(member, Function):
            if member.is_property:
                return self.result_of(member)
            on_instance = isinstance(owner, Instance) and member.has_receiver
            if on_instance or "classmethod" in member.decorators:
                return Method(member, cls)
        elif isinstance(member, Variable) and member.scope is cls and self._is_enum(cls):
            return Instance(cls)
        return self.value_of(member)

    def result_of(self, function: Function) -> Value:
        return self._once(function, lambda: self._returned(function))

    def _once(self, definition: Definition, infer: Callable[[], Value]) -> Value:
        key = (definition.parent, definition.name, definition.statement)
        if key not in self._settled:
            self._settled[key] = NONE  # what `x = x or y` finds: it adds nothing to `y`
            value = infer()
            if value is None and self.program.in_engine(definition):
                value = Untyped(definition.symbol)
            self._settled[key] = value
        return self._settled[key]

    def _stored(self, variable: Variable) -> Value:
        scope, owner = variable.scope, variable.parent
        if variable.annotation:
            return self._declared(variable, scope, variable.annotation)
        if isinstance(scope, Function) and variable.statement is scope.statement:
            return self._receiver(scope) if variable.name in scope.signature.names[:1] else None
        assert owner
        if not isinstance(owner, Class):
            return self._assigned(owner.lookup(variable.name))
        bindings = [d for cls in self.program.classes(owner) for d in cls.members(variable.name)]
        declared = next((d for d in bindings if isinstance(d, Variable) and d.annotation), None)
        return self.value_of(declared) if declared else self._assigned(bindings)

    def _declared(
        self, definition: Definition, scope: Scope, annotation: cst.BaseExpression
    ) -> Value:
        value = described(self.program, scope, annotation)
        return (
            declared_by(value, definition.symbol) if self.program.in_engine(definition) else value
        )

    def _assigned(self, bindings: list[Definition]) -> Value:
        return either(
            self._evaluate(self, d.scope, d.value) if d.value else None
            for d in bindings
            if isinstance(d, Variable)
        )

    def _receiver(self, method: Function) -> Value:
        if not (method.has_receiver and isinstance(method.parent, Class)):
            return None
        takes_class = "classmethod" in method.decorators or method.name == "__new__"
        return method.parent if takes_class else Instance(method.parent)

    def _returned(self, function: Function) -> Value:
        if function.node.returns:
            declared = self._declared(function, function, function.node.returns.annotation)
            manages = function.decorators & {"contextmanager", "asynccontextmanager"}
            return element(declared) if manages else declared
        returns = (s.node for s in function.statements if s.keyword == "return")
        values = (node.value for node in returns if isinstance(node, cst.Return) and node.value)
        return either(self._evaluate(self, function, value) for value in values)

    def _is_enum(self, cls: Class) -> bool:
        bases = self.program.ancestry(cls)
        return any(isinstance(base, Foreign) and base.name.startswith("enum.") for base in bases)
