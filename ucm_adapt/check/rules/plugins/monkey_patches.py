"""Finds what a plugin grafts onto the engine at run time, which no source of the engine shows."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import libcst as cst

from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.resolve.names.definitions import Class, Function, Module, Scope, assignments
from ucm_adapt.check.resolve.types.evaluator import evaluate
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.resolve.types.values import Instance, Value, options
from ucm_adapt.check.source.outline import Statement
from ucm_adapt.check.source.syntax import calls, dotted, string

_SETTER = re.compile(r"set_?attr|patch|inject|replace_param")
_Setting = tuple[cst.BaseExpression, str, cst.BaseExpression | None]  # owner, name and value


@dataclass
class Grafts:
    # By attribute name, what it is set on. None stands for an object of unknown class.
    owners: dict[str, set[Class | None]] = field(default_factory=dict)
    donors: set[Class] = field(default_factory=set)  # whose methods run with another `self`
    classes: dict[str, set[Class]] = field(default_factory=dict)  # that it is set on themselves
    substitutes: dict[str, list[Class]] = field(default_factory=dict)  # by the name that they take

    def cover(self, name: str, ancestry: Collection[object]) -> bool:
        return any(owner is None or owner in ancestry for owner in self.owners.get(name, ()))

    def on_class(self, name: str, ancestry: Collection[object]) -> bool:
        return any(cls in ancestry for cls in self.classes.get(name, ()))

    def substitutes_for(self, classes: Iterable[Class]) -> Iterator[Class]:
        return (other for cls in classes for other in self.substitutes.get(cls.name, ()))


def find_grafts(inference: Inference, modules: Iterable[Module]) -> Grafts:
    grafts, program = Grafts(), inference.program
    for module in modules:
        try:
            with program.budget.for_one_module():
                for scope, statement in module.walk():
                    for setting in _set_by(scope, statement):
                        _record(grafts, inference, scope, setting)
        except SourceError:
            continue  # the walk reads the same statements, and reports it
    grafts.donors = {donor for donor in grafts.donors if not program.in_engine(donor)}
    return grafts


def _record(grafts: Grafts, inference: Inference, scope: Scope, setting: _Setting) -> None:
    owner, name, value = setting
    owners = options(evaluate(inference, scope, owner))
    grafts.owners.setdefault(name, set()).update(map(_class_of, owners))
    grafts.classes.setdefault(name, set()).update(o for o in owners if isinstance(o, Class))
    found = inference.program.denote(scope, value) if value else None
    if isinstance(found, Function) and isinstance(found.parent, Class):
        grafts.donors.add(found.parent)
    elif isinstance(found, Class):
        grafts.substitutes.setdefault(name, []).append(found)


def _class_of(value: Value) -> Class | None:
    cls = value.cls if isinstance(value, Instance) else value
    return cls if isinstance(cls, Class) else None


def _set_by(scope: Scope, statement: Statement) -> Iterator[_Setting]:
    """For `other.name = value`, and for a call in the manner of `setattr(other, "name", value)`."""
    # What a method sets on `self` is a member of its class. Any other `self` is the engine's.
    receivers = ("self", "cls") if isinstance(scope.parent, Class) else ()
    if "." in statement.targets:
        for target, _, value in assignments(statement.node):
            if isinstance(target, cst.Attribute) and dotted(target.value) not in receivers:
                yield target.value, target.attr.value, value
    if statement.keyword in ("", "return") and re.search(
        f"{_SETTER.pattern}|\\.register_", statement.text
    ):
        for call in calls(statement.node):
            yield from _set_by_call(scope, call)


def _set_by_call(scope: Scope, call: cst.Call) -> Iterator[_Setting]:
    callee, given = call.func, [argument.value for argument in call.args]
    if len(given) == 3 and _SETTER.search(dotted(callee) or ""):
        for name in _names(scope, given[1]):
            yield given[0], name, given[2]
    elif given and isinstance(callee, cst.Attribute) and callee.attr.value.startswith("register_"):
        for name in _names(scope, given[0]):
            yield callee.value, name, None


def _names(scope: Scope, node: cst.BaseExpression) -> Iterator[str]:
    """A string, or those of the constant or the loop that a variable comes from."""
    if name := string(node):
        yield name
    elif isinstance(node, cst.Name):
        for binding in scope.lookup(node.value) or scope.module.lookup(node.value):
            yield from re.findall(r"""["'](\w+)["']""", binding.statement.text)
