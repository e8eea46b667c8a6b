"""Finds reasons why an object in a plugin may support a use that its declared type does not."""

from __future__ import annotations

from collections.abc import Callable

from ucm_adapt.check.resolve.names.constructors import constructor
from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function
from ucm_adapt.check.resolve.names.program import External, Missing, Program
from ucm_adapt.check.resolve.names.search import Search
from ucm_adapt.check.resolve.names.signatures import Arguments, Signature, accepts
from ucm_adapt.check.resolve.types.access import lacking_kind
from ucm_adapt.check.resolve.types.values import Instance, Value
from ucm_adapt.check.rules.plugins.monkey_patches import MonkeyPatches
from ucm_adapt.check.rules.plugins.references import ReferenceGraph


class Suppressions:
    """Each `for_` method returns the reason that turns a finding into a note, or else None."""

    def __init__(
        self,
        program: Program,
        search: Search,
        monkey_patches: MonkeyPatches,
        references: ReferenceGraph,
    ) -> None:
        self._program = program
        self._search = search
        self._monkey_patches = monkey_patches
        self._references = references

    def for_absent(self, owner: Value, name: str, is_special: bool = False) -> str | None:
        """Suppress a missing attribute. `is_special` is for a method such as `__iter__`."""
        cls = owner.cls if isinstance(owner, Instance) else owner
        if self.is_monkey_patched(cls, name):
            return "the plugin may set it itself"
        if not isinstance(cls, Class):
            return None
        if subclass := self._search.subclass_with(cls, name):
            return f"its subclass {subclass.name} has it"
        for replacement in self._replacements(cls, name):
            if isinstance(self._program.member(replacement, name), Definition):
                return f"the plugin's {replacement.name} may stand in for it, and has it"
        if is_special:  # Some class always has a given special method, so no search is made.
            return f"{cls.name} only names a role" if self._is_protocol_or_marker(cls) else None
        if self._is_protocol_or_marker(cls) and (other := self._search.class_with(name)):
            return f"{cls.name} only names a role, and {other.name} has it"
        return None

    def for_argument(self, owner: Value, allows: Callable[[Value], bool]) -> str | None:
        """Suppress a use of a parameter if each value that the plugin really passes `allows` it."""
        if isinstance(owner, Instance) and owner.parameter:
            passed = list(self._references.arguments_for(owner.parameter))
            if passed and all(map(allows, passed)):
                return "the plugin passes another type than it annotates"
        return None

    def for_read_only(self, cls: Class, name: str) -> str | None:
        """Suppress an assignment to a read-only attribute that the plugin redefines."""
        if self._monkey_patches.on_class(name, self._program.mro(cls)):
            return "the plugin may replace it"
        subclass = self._search.subclass_with(cls, name, redefined=True)
        return f"its subclass {subclass.name} redefines it" if subclass else None

    def for_call(self, method: Function, receiver: Class | None, call: Arguments) -> str | None:
        """Suppress a call that the plugin's own replacement of the method would accept.

        `receiver` is the declared class of the object, if the object may be of a subclass.
        """
        if self.is_monkey_patched(receiver or method.parent, method.name):
            return "the plugin may replace it"
        if receiver is None:
            return None
        subclasses = self._search.our_subclasses(receiver, method.name)
        for cls in (*subclasses, *self._replacements(receiver, method.name)):
            own = self._program.member(cls, method.name)
            if not isinstance(own, Function) or self._program.in_engine(own):
                continue
            if _declares_all(call, own.bound_signature):
                return f"it may be the plugin's {cls.name}, which takes this call"
        return None

    def for_construction(self, cls: Class, call: Arguments, inherited: bool) -> str | None:
        """Suppress a constructor call that a replacement of the class would accept.

        The replacement may be a monkey patch, or a registered subclass that the engine's `__new__`
        builds.
        """
        mro = self._program.mro_classes(cls)
        if self._monkey_patches.on_class("__init__", mro):
            return "the plugin may replace it"
        candidates = list(self._monkey_patches.replacements_for(mro[1:2] if inherited else [cls]))
        if not inherited and any(ancestor.lookup("__new__") for ancestor in mro):
            candidates += self._search.our_subclasses(cls, "__init__")
        for other in candidates:
            found = constructor(self._program, other)
            if other is not cls and found and _consumes_all(call, *found):
                return f"{other.name} may be built in its place, and takes this call"
        return None

    def has(self, value: Value, name: str) -> bool:
        """Return whether the value may have the attribute."""
        if isinstance(value, Instance):
            return not isinstance(self._program.member(value.cls, name), Missing)
        return not lacking_kind(value, name)

    def is_monkey_patched(self, owner: object, name: str) -> bool:
        mro = self._program.mro(owner) if isinstance(owner, Class) else ()
        if name.startswith("__"):
            return self._monkey_patches.on_class(name, mro)
        return self._monkey_patches.may_set(name, mro)

    def _replacements(self, cls: Class, name: str) -> list[Class]:
        """Return the plugin's classes whose instances may be used in place of a `cls`.

        An unrelated class of the very same name is left out, since it is merely a copy from some
        release.
        """
        found = list(self._monkey_patches.replacements_for(self._program.mro_classes(cls)))
        if self._program.in_engine(cls):
            found += self._search.duck_types(cls, name)
        return [c for c in found if c.name != cls.name or cls in self._program.mro(c)]

    def _is_protocol_or_marker(self, cls: Class) -> bool:
        """Return whether the class is a protocol or has no members, so that objects have more."""
        mro = self._program.mro(cls)
        return mro[1:2] == [External("typing.Protocol")] or all(
            not each.names() if isinstance(each, Class) else each == External("abc.ABC")
            for each in mro
        )


def _declares_all(call: Arguments, signature: Signature) -> bool:
    """Return whether the signature accepts the call and names each of its keywords.

    `**kwargs` does not count, because an override usually passes that on to the base, where the
    call would fail.
    """
    return accepts(signature, call) and all(map(signature.get, call.keywords))


def _consumes_all(call: Arguments, definition: Definition, signature: Signature) -> bool:
    """Like `_declares_all`, but also accept a function that calls `kwargs.pop(…)`."""
    pops = isinstance(definition, Function) and any(
        statement.contains(f"{signature.star_star}.pop(") for statement in definition.statements
    )
    return accepts(signature, call) if pops else _declares_all(call, signature)
