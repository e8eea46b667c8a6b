"""Finds what a plugin grafts onto the engine at run time, which no source of the engine shows."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

import libcst as cst

from ucm_adapt.check.definitions import Class, Function, Module, assignments
from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.evaluator import evaluate
from ucm_adapt.check.inference import Inference
from ucm_adapt.check.outline import Statement
from ucm_adapt.check.syntax import dotted, string
from ucm_adapt.check.values import Instance, Value, options

_SETTER = re.compile(r"[\w.]*(?:setattr|patch|inject)\w*\(")


@dataclass
class Grafts:
    # By attribute name, what it is set on. None stands for an object of unknown class.
    owners: dict[str, set[Class | None]] = field(default_factory=dict)
    donors: set[Class] = field(default_factory=set)  # whose methods run with another `self`

    def cover(self, name: str, ancestry: Container[object]) -> bool:
        return any(owner is None or owner in ancestry for owner in self.owners.get(name, ()))


def find_grafts(inference: Inference, modules: Iterable[Module]) -> Grafts:
    grafts, program = Grafts(), inference.program
    for module in modules:
        try:
            for scope, statement in module.walk():
                for owner, name, value in _set_by(statement):
                    owners = map(_class_of, options(evaluate(inference, scope, owner)))
                    grafts.owners.setdefault(name, set()).update(owners)
                    method = program.denote(scope, value) if value else None
                    if isinstance(method, Function) and isinstance(method.parent, Class):
                        grafts.donors.add(method.parent)
        except SourceError:
            continue  # the walk reads the same statements, and reports it
    grafts.donors = {donor for donor in grafts.donors if not program.in_engine(donor)}
    return grafts


def _class_of(value: Value) -> Class | None:
    cls = value.cls if isinstance(value, Instance) else value
    return cls if isinstance(cls, Class) else None


def _set_by(
    statement: Statement,
) -> Iterator[tuple[cst.BaseExpression, str, cst.BaseExpression | None]]:
    """For `other.name = value`, and for a call in the manner of `setattr(other, "name", value)`."""
    if "." in statement.targets:
        for target, _, value in assignments(statement.node):
            if isinstance(target, cst.Attribute) and dotted(target.value) not in ("self", "cls"):
                yield target.value, target.attr.value, value
    elif _SETTER.match(statement.text) and isinstance(statement.node, cst.Expr):
        call = statement.node.value
        if isinstance(call, cst.Call) and len(call.args) == 3:
            name = string(call.args[1].value)
            if name:
                yield call.args[0].value, name, call.args[2].value
