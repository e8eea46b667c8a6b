"""Infers a definition's value from its annotation, or else from what is assigned or returned."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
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
from ucm_adapt.check.resolve.names.program import External, Missing, Program, Resolution
from ucm_adapt.check.resolve.types import reachability
from ucm_adapt.check.resolve.types.annotations import type_arguments, value_of_annotation
from ucm_adapt.check.resolve.types.values import (
    ALWAYS_FALSE,
    ALWAYS_TRUE,
    FALSE,
    NONE,
    NUMBER,
    TRUE,
    TRUTH_UNKNOWN,
    BoundMethod,
    CollectionValue,
    Deferred,
    Instance,
    MappingValue,
    StaticCondition,
    TupleValue,
    Untyped,
    Value,
    element,
    item,
    limit_size,
    mark_origin,
    union,
    union_items,
)
from ucm_adapt.check.resolve.types.version_tests import VersionTests
from ucm_adapt.check.source.files import within
from ucm_adapt.check.source.outline import Statement


@dataclass(frozen=True)
class PluginContext:
    """What inference needs to follow a plugin's version tests and feature tests.

    Our own code is checked without it, because the matrix selects our code for each release.
    """

    version_tests: VersionTests
    is_set_once: Callable[[str], bool]


class Inference:
    """Infers and caches the values of variables and the results of functions.

    It evaluates expressions through the `evaluate` argument, since the evaluator imports this
    module.
    """

    def __init__(
        self,
        program: Program,
        evaluate: Callable[[Inference, Scope, cst.BaseExpression], Value],
        variants: Iterable[str],
        plugin: PluginContext | None = None,
        flags: Mapping[str, bool] | None = None,
    ) -> None:
        self.program = program
        self.variants = frozenset(variants)  # The matrix selects these for this release.
        self.flags = flags or {}  # These are the values of the matrix's flags on this release.
        self.plugin = plugin
        self._evaluate = evaluate
        self._type_arguments: dict[Class, dict[Class, Class]] = {}
        self._cache: dict[tuple[Scope | None, str, object], Value] = {}

    def value_of(self, found: Resolution | None) -> Value:
        """Return the value of a resolved name."""
        if isinstance(found, Variable):
            return self._cached(found, lambda: self._variable_value(found))
        return found if isinstance(found, (Module, Class, Function, External)) else None

    def member_of(self, owner: Class | Instance, member: Resolution | None) -> Value:
        """Return the value of a member as it is read from `owner`: bound, if it is a method."""
        cls = owner.cls if isinstance(owner, Instance) else owner
        if isinstance(member, Function):
            if member.is_property:
                return self._specialised(cls, self.result_of(member))
            on_instance = isinstance(owner, Instance) and member.has_receiver
            if on_instance or "classmethod" in member.decorators:
                return BoundMethod(member, cls, isinstance(owner, Instance) and owner.via_super)
        elif isinstance(member, Variable) and member.scope is cls and self._is_enum(cls):
            return Instance(cls)
        return self._specialised(cls, self.value_of(member))

    def result_of(self, function: Function) -> Value:
        """Return the value of a call of `function`."""
        return self._cached(function, lambda: self._call_result(function))

    def _cached(self, definition: Definition, infer: Callable[[], Value]) -> Value:
        """Run `infer` once for a definition. An unknown engine value becomes Untyped."""
        key = (definition.parent, definition.name, definition.statement)
        if key not in self._cache:
            # A recursive use, as in `x = x or y`, finds NONE, which adds nothing to a union.
            self._cache[key] = NONE
            try:
                value = limit_size(infer())
            finally:
                del self._cache[key]
            if value is None and self.program.in_engine(definition):
                value = Untyped(definition.symbol)
            self._cache[key] = value
        return self._cache[key]

    def _variable_value(self, variable: Variable) -> Value:
        scope, owner = variable.scope, variable.parent
        if variable.annotation:
            declared = self._declared(variable, scope, variable.annotation)
            is_flag = declared == NUMBER and variable.value and not isinstance(owner, Class)
            if self.plugin and is_flag and owner and not self.program.in_engine(variable):
                return (
                    reachability.static_condition(self._assigned(owner.lookup(variable.name)))
                    or declared
                )
            return declared
        if isinstance(scope, Function) and variable.statement is scope.statement:
            return self._self_value(scope) if variable.name in scope.signature.names[:1] else None
        assert owner
        if not isinstance(owner, Class):
            return self._assigned(owner.lookup(variable.name))
        bindings = [
            d for cls in self.program.mro_classes(owner) for d in cls.members(variable.name)
        ]
        if self.plugin and not self.program.in_engine(owner):
            # A plugin may store an object of its own class where the base declares another.
            own = self._assigned(owner.members(variable.name))
            if any(map(self._is_plugin_object, union_items(own))):
                return own
            is_false = own == FALSE and len(bindings) == 1 and isinstance(scope, Function)
            if is_false and self.plugin.is_set_once(variable.name):
                return ALWAYS_FALSE
        annotated = next((d for d in bindings if isinstance(d, Variable) and d.annotation), None)
        return self.value_of(annotated) if annotated else self._assigned(bindings)

    def _declared(
        self, definition: Definition, scope: Scope, annotation: cst.BaseExpression
    ) -> Value:
        value = value_of_annotation(self.program, scope, annotation)
        return (
            mark_origin(value, definition.symbol) if self.program.in_engine(definition) else value
        )

    def _assigned(self, bindings: list[Definition]) -> Value:
        """Return the union of the values that `bindings` assign."""
        self.program.budget.spend(len(bindings))
        variables = [d for d in bindings if isinstance(d, Variable)]
        values = {d: self._evaluate(self, d.scope, d.value) if d.value else None for d in variables}
        is_flag = len(bindings) > 1 and any(v in (TRUE, FALSE, NONE) for v in values.values())
        if self.plugin and is_flag and not self.program.in_engine(variables[0]):
            return self._flag_value(values)
        return union(values.values())

    def _flag_value(self, assigned: dict[Variable, Value]) -> Value:
        """Return the value of a plugin's flag, from the assignments that run on this release.

        An example is `HAS_NEW_API`, set in the branches of a version test or of a `try: import`.
        """
        runs = {d: self._reachability(d.scope, d.statement) for d in assigned}
        if TRUTH_UNKNOWN in runs.values() and all(v in (TRUE, FALSE) for v in assigned.values()):
            return TRUTH_UNKNOWN
        if not any(condition and condition.holds is not None for condition in runs.values()):
            return union(assigned.values())
        reachable = [d for d in assigned if runs[d] != ALWAYS_FALSE]
        # A last assignment that surely runs overwrites the others. That does not hold for
        # `self.x`, since the order in which methods run is not known.
        last = reachable[-1] if reachable else None
        if last and runs[last] == ALWAYS_TRUE and last.scope is last.parent:
            reachable = [last]
        return reachability.as_static_condition(union(assigned[d] for d in reachable))

    def _reachability(self, scope: Scope, statement: Statement) -> StaticCondition | None:
        """Return whether a statement runs on this release, or None if the release has no say."""
        self.program.budget.spend(len(scope.statements))
        conditions: list[Value] = []
        for *earlier, clause in reachability.enclosing_clauses(scope.body, statement):
            first = [*earlier, clause][0]
            if first.keyword == "try" and clause.keyword != "finally":
                succeeds = self._imports_succeed(scope, first)
                conditions.append(
                    reachability.negated(succeeds) if clause.keyword == "except" else succeeds
                )
            elif first.keyword == "if":
                conditions += (reachability.negated(self._test(scope, each)) for each in earlier)
                conditions += [] if clause.keyword == "else" else [self._test(scope, clause)]
        if not conditions:
            return None
        both = functools.partial(reachability.combined, is_and=True)
        return reachability.static_condition(functools.reduce(both, conditions))

    def _test(self, scope: Scope, clause: Statement) -> Value:
        node = clause.node
        return self._evaluate(self, scope, node.test) if isinstance(node, cst.If) else None

    def _imports_succeed(self, scope: Scope, try_clause: Statement) -> StaticCondition | None:
        """Return whether the engine imports in a `try` succeed, or None if it has none."""
        imports = (d for s in try_clause.body for d in scope.defined_by(s) if isinstance(d, Import))
        found = [
            self.program.follow_import(d) for d in imports if within(d.source, self.program.engine)
        ]
        gone = [each for each in found if isinstance(each, Missing)]
        if any(severity_of(each.kind) is Severity.UNDECIDED for each in gone):
            return TRUTH_UNKNOWN
        return StaticCondition(not gone) if found else None

    def _is_plugin_object(self, value: Value) -> bool:
        if isinstance(value, (CollectionValue, MappingValue)):
            return isinstance(item(value), TupleValue) or self._is_plugin_object(item(value))
        return isinstance(value, Instance) and not self.program.in_engine(value.cls)

    def _specialised(self, cls: Class, value: Value) -> Value:
        """Substitute type arguments: in a subclass of `Base[Own]`, the base's `T` is `Own`."""
        if cls not in self._type_arguments:
            self._type_arguments[cls] = type_arguments(self.program, cls)
        if not (given := self._type_arguments[cls]):
            return value
        specialised: list[Value] = []
        for option in union_items(value):
            if isinstance(option, Instance):
                option = Instance(given.get(option.cls, option.cls))
            elif isinstance(option, Class):
                option = given.get(option, option)
            specialised.append(option)
        return union(specialised)

    def _self_value(self, method: Function) -> Value:
        if not (method.has_receiver and isinstance(method.parent, Class)):
            return None
        takes_class = "classmethod" in method.decorators or method.name == "__new__"
        return method.parent if takes_class else Instance(method.parent)

    def _call_result(self, function: Function) -> Value:
        result = self._return_value(function)
        if result is None and self.program.in_engine(function):
            result = Untyped(function.symbol)
        if function.decorators & {"contextmanager", "asynccontextmanager"}:
            return Deferred(element(result))
        if function.is_async and not function.is_generator:
            return Deferred(result)
        return result

    def _return_value(self, function: Function) -> Value:
        if function.node.returns:
            declared = self._declared(function, function, function.node.returns.annotation)
            if declared == NONE and self.program.in_engine(function):
                return replace(NONE, origin=function.symbol)
            # A plugin's `-> bool` function may be a version test, so its body is read.
            if declared != NUMBER or not self.plugin or self.program.in_engine(function):
                return declared
            return reachability.static_condition(self._inferred_return(function)) or declared
        return self._inferred_return(function)

    def _inferred_return(self, function: Function) -> Value:
        returns = (s.node for s in function.statements if s.keyword == "return")
        values = (node.value for node in returns if isinstance(node, cst.Return) and node.value)
        return union(self._evaluate(self, function, value) for value in values)

    def _is_enum(self, cls: Class) -> bool:
        bases = self.program.mro(cls)
        return any(isinstance(base, External) and base.name.startswith("enum.") for base in bases)
