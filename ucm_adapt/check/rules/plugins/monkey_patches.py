"""Finds a plugin's monkey patches: the attributes that it sets on other objects at run time.

The engine's source does not show these attributes, so a use of one would look broken.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

import libcst as cst

from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.resolve.names.definitions import Class, Function, Module, Scope, assignments
from ucm_adapt.check.resolve.types.evaluator import evaluate
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.resolve.types.values import Instance, Value, union_items
from ucm_adapt.check.source.outline import Statement
from ucm_adapt.check.source.syntax import calls, dotted_name, string_value

_SETTER = re.compile(r"set_?attr|patch|inject|replace_param")
# The fields are the owner, the attribute's name and the value.
_Assignment = tuple[cst.BaseExpression, str, cst.BaseExpression | None]


@dataclass
class MonkeyPatches:
    """The assignments of the form `owner.name = value` that a plugin makes, indexed by name."""

    # For each attribute, these are the classes of its owners. None is an owner of unknown class.
    owners: dict[str, set[Class | None]] = field(default_factory=dict)
    # The plugin copies methods of these classes onto others, so they run with another `self`.
    mixin_sources: set[Class] = field(default_factory=set)
    # For each attribute, these are the owners that are themselves classes.
    classes: dict[str, set[Class]] = field(default_factory=dict)
    # For each name, these are the classes that the plugin assigns to it.
    replacements: dict[str, list[Class]] = field(default_factory=dict)

    def may_set(self, name: str, mro: Collection[object]) -> bool:
        """Return whether the plugin may set `name` on an object whose class has this MRO."""
        return any(owner is None or owner in mro for owner in self.owners.get(name, ()))

    def on_class(self, name: str, mro: Collection[object]) -> bool:
        """Return whether the plugin sets `name` on a class of the MRO, not on an instance."""
        return any(cls in mro for cls in self.classes.get(name, ()))

    def replacements_for(self, classes: Iterable[Class]) -> Iterator[Class]:
        """Yield the classes that the plugin assigns to the name of any of `classes`."""
        return (other for cls in classes for other in self.replacements.get(cls.name, ()))


def find_monkey_patches(inference: Inference, modules: Iterable[Module]) -> MonkeyPatches:
    """Scan a plugin's modules. This runs before the walk, which needs the result."""
    monkey_patches, program = MonkeyPatches(), inference.program
    for module in modules:
        try:
            with program.budget.for_one_module():
                for scope, statement in module.walk():
                    for assignment in _assignments_in(scope, statement):
                        _record(monkey_patches, inference, scope, assignment)
        except SourceError:
            continue  # The walk reads the same statements, and reports the error.
    monkey_patches.mixin_sources = {
        source for source in monkey_patches.mixin_sources if not program.in_engine(source)
    }
    return monkey_patches


def _record(
    monkey_patches: MonkeyPatches, inference: Inference, scope: Scope, assignment: _Assignment
) -> None:
    owner, name, value = assignment
    owners = union_items(evaluate(inference, scope, owner))
    monkey_patches.owners.setdefault(name, set()).update(map(_class_of, owners))
    monkey_patches.classes.setdefault(name, set()).update(o for o in owners if isinstance(o, Class))
    found = inference.program.resolve_expression(scope, value) if value else None
    if isinstance(found, Function) and isinstance(found.parent, Class):
        monkey_patches.mixin_sources.add(found.parent)
    elif isinstance(found, Class):
        monkey_patches.replacements.setdefault(name, []).append(found)


def _class_of(value: Value) -> Class | None:
    cls = value.cls if isinstance(value, Instance) else value
    return cls if isinstance(cls, Class) else None


def _assignments_in(scope: Scope, statement: Statement) -> Iterator[_Assignment]:
    """Yield each `other.name = value`, and each call like `setattr(other, "name", value)`."""
    # An assignment to a method's `self` defines a member of its class. In a plain function, `self`
    # is an engine object.
    receivers = ("self", "cls") if isinstance(scope.parent, Class) else ()
    if "." in statement.targets:
        for target, _, value in assignments(statement.node):
            if isinstance(target, cst.Attribute) and dotted_name(target.value) not in receivers:
                yield target.value, target.attr.value, value
    if statement.keyword in ("", "return") and re.search(
        f"{_SETTER.pattern}|\\.register_", statement.text
    ):
        for call in calls(statement.node):
            yield from _assignments_by_call(scope, call)


def _assignments_by_call(scope: Scope, call: cst.Call) -> Iterator[_Assignment]:
    callee, given = call.func, [argument.value for argument in call.args]
    if len(given) == 3 and _SETTER.search(dotted_name(callee) or ""):
        for name in _names(scope, given[1]):
            yield given[0], name, given[2]
    elif given and isinstance(callee, cst.Attribute) and callee.attr.value.startswith("register_"):
        for name in _names(scope, given[0]):
            yield callee.value, name, None


def _names(scope: Scope, node: cst.BaseExpression) -> Iterator[str]:
    """Yield a string's value, or the strings in the constant or loop that binds a variable."""
    if name := string_value(node):
        yield name
    elif isinstance(node, cst.Name):
        for binding in scope.lookup(node.value) or scope.module.lookup(node.value):
            yield from re.findall(r"""["'](\w+)["']""", binding.statement.text)
