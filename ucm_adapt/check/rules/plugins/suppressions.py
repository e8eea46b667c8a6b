"""Why a plugin's object may allow what its declared type does not."""

from __future__ import annotations

from collections.abc import Callable

from ucm_adapt.check.resolve.names.constructors import constructor
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function
from ucm_adapt.check.resolve.names.program import Foreign, Missing, Program
from ucm_adapt.check.resolve.names.search import Search
from ucm_adapt.check.resolve.names.signatures import Arguments, Signature, accepts
from ucm_adapt.check.resolve.types.access import lacking
from ucm_adapt.check.resolve.types.values import Instance, Value
from ucm_adapt.check.rules.plugins.monkey_patches import Grafts
from ucm_adapt.check.rules.plugins.references import Traffic


class Excuses:
    def __init__(self, program: Program, search: Search, grafts: Grafts, traffic: Traffic) -> None:
        self._program = program
        self._search = search
        self._grafts = grafts
        self._traffic = traffic

    def for_absent(self, owner: Value, name: str, is_special: bool = False) -> str | None:
        cls = owner.cls if isinstance(owner, Instance) else owner
        if self.is_grafted(cls, name):
            return "the plugin may set it itself"
        if not isinstance(cls, Class):
            return None
        if subclass := self._search.subclass_with(cls, name):
            return f"its subclass {subclass.name} has it"
        for substitute in self._substitutes(cls, name):
            if isinstance(self._program.member(substitute, name), Definition):
                return f"the plugin's {substitute.name} may stand in for it, and has it"
        if is_special:  # which some class or other always has
            return f"{cls.name} only names a role" if self._is_only_a_role(cls) else None
        if self._is_only_a_role(cls) and (other := self._search.class_with(name)):
            return f"{cls.name} only names a role, and {other.name} has it"
        return None

    def for_argument(self, owner: Value, allows: Callable[[Value], bool]) -> str | None:
        """For a parameter whose annotation the plugin's own calls contradict."""
        if isinstance(owner, Instance) and owner.parameter:
            passed = list(self._traffic.passed(owner.parameter))
            if passed and all(map(allows, passed)):
                return "the plugin passes another type than it annotates"
        return None

    def for_read_only(self, cls: Class, name: str) -> str | None:
        if self._grafts.on_class(name, self._program.ancestry(cls)):
            return "the plugin may replace it"
        subclass = self._search.subclass_with(cls, name, redefined=True)
        return f"its subclass {subclass.name} redefines it" if subclass else None

    def for_call(self, method: Function, receiver: Class | None, call: Arguments) -> str | None:
        """`receiver` is the declared class of an object that may be of a subclass."""
        if self.is_grafted(receiver or method.parent, method.name):
            return "the plugin may replace it"
        if receiver is None:
            return None
        subclasses = self._search.our_subclasses(receiver, method.name)
        for cls in (*subclasses, *self._substitutes(receiver, method.name)):
            own = self._program.member(cls, method.name)
            if not isinstance(own, Function) or self._program.in_engine(own):
                continue
            if _is_made_for(call, own.bound_signature):
                return f"it may be the plugin's {cls.name}, which takes this call"
        return None

    def for_construction(self, cls: Class, call: Arguments, inherited: bool) -> str | None:
        """An engine's `__new__` may build the subclass that a plugin has registered."""
        ancestry = self._program.classes(cls)
        if self._grafts.on_class("__init__", ancestry):
            return "the plugin may replace it"
        candidates = list(self._grafts.substitutes_for(ancestry[1:2] if inherited else [cls]))
        if not inherited and any(ancestor.lookup("__new__") for ancestor in ancestry):
            candidates += self._search.our_subclasses(cls, "__init__")
        for other in candidates:
            found = constructor(self._program, other)
            if other is not cls and found and _pops_or_takes(call, *found):
                return f"{other.name} may be built in its place, and takes this call"
        return None

    def has(self, value: Value, name: str) -> bool:
        if isinstance(value, Instance):
            return not isinstance(self._program.member(value.cls, name), Missing)
        return not lacking(value, name)

    def is_grafted(self, owner: object, name: str) -> bool:
        ancestry = self._program.ancestry(owner) if isinstance(owner, Class) else ()
        if name.startswith("__"):
            return self._grafts.on_class(name, ancestry)
        return self._grafts.cover(name, ancestry)

    def _substitutes(self, cls: Class, name: str) -> list[Class]:
        """A class of the very same name is a copy from some release, which shows nothing."""
        found = list(self._grafts.substitutes_for(self._program.classes(cls)))
        if self._program.in_engine(cls):
            found += self._search.stand_ins(cls, name)
        return [c for c in found if c.name != cls.name or cls in self._program.ancestry(c)]

    def _is_only_a_role(self, cls: Class) -> bool:
        """A protocol lists only what the engine needs of an object, and a marker class nothing."""
        ancestry = self._program.ancestry(cls)
        return ancestry[1:2] == [Foreign("typing.Protocol")] or all(
            not each.names() if isinstance(each, Class) else each == Foreign("abc.ABC")
            for each in ancestry
        )


def _is_made_for(call: Arguments, signature: Signature) -> bool:
    """An override that only hands `**kwargs` on to its base would fail there."""
    return accepts(signature, call) and all(map(signature.get, call.keywords))


def _pops_or_takes(call: Arguments, definition: Definition, signature: Signature) -> bool:
    pops = isinstance(definition, Function) and any(
        statement.contains(f"{signature.star_star}.pop(") for statement in definition.statements
    )
    return accepts(signature, call) if pops else _is_made_for(call, signature)
