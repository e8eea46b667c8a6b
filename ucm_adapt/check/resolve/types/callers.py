"""Finds the engine's calls that can reach a method or the constructor of a subclass of ours."""

from __future__ import annotations

from collections.abc import Iterator

from ucm_adapt.check.resolve.names.definitions import Class, Function
from ucm_adapt.check.resolve.names.search import Search, Site
from ucm_adapt.check.resolve.names.signatures import Arguments, Signature
from ucm_adapt.check.resolve.types.evaluator import evaluate
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.resolve.types.values import Instance, Untyped, options
from ucm_adapt.check.source.syntax import dotted


class Callers:
    def __init__(self, inference: Inference, search: Search) -> None:
        self._inference = inference
        self._program = inference.program
        self._search = search

    def refused(self, cls: Class, ours: Signature, base: Function) -> str | None:
        """A call that the base accepts, and that the override in `cls` does not."""
        theirs = base.bound_signature
        for site in self._search.calls_of(base.name):
            call = Arguments.of(site.node)
            for parameter, is_named in _surplus(call, ours, theirs):
                reaches = self.reaches(site, cls)
                if reaches is None:
                    reaches = is_named and not self._has_namesake(base, parameter)
                if reaches:
                    return f"{site.where} passes `{parameter}`"
        return None

    def constructions(self, cls: Class) -> Iterator[Site]:
        """Calls of a value that is annotated as `type[Base]`, and so may be `cls`."""
        for base in filter(self._program.in_engine, self._program.classes(cls)):
            for site in self._search.calls_beside_type_of(base):
                callee = site.node.func
                if dotted(callee) == "cls" or self._program.denote(site.scope, callee) is base:
                    continue
                if base in options(evaluate(self._inference, site.scope, callee)):
                    yield site

    def reaches(self, site: Site, cls: Class) -> bool | None:
        """Whether the receiver may be a `cls`. None if the source does not show what it is."""
        assert site.receiver
        receivers = options(evaluate(self._inference, site.scope, site.receiver))
        for receiver in receivers:
            if isinstance(receiver, Instance) and not receiver.via_super:
                receiver = receiver.cls
            if receiver in self._program.classes(cls):
                return True
        return None if any(r is None or isinstance(r, Untyped) for r in receivers) else False

    def _has_namesake(self, base: Function, parameter: str) -> bool:
        """Whether an unrelated class's method would explain the call as well."""
        return any(
            method.signature.get(parameter) and base.parent not in self._program.ancestry(cls)
            for cls, method in self._search.methods_named(base.name)
        )


def _surplus(call: Arguments, ours: Signature, base: Signature) -> Iterator[tuple[str, bool]]:
    """Each parameter that only the base has a place for, and whether the call shows its name."""
    if len(call.positional) > len(base.positional):
        return
    if not all(map(base.takes_keyword, call.keywords)):
        return
    if not ours.star:
        placed = list(zip(call.positional, base.positional, strict=False))
        for given, slot in placed[len(ours.positional) :]:
            yield slot.name, given == slot.name.lstrip("_")
    yield from ((keyword, True) for keyword in call.keywords if not ours.takes_keyword(keyword))
