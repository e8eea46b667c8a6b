"""Finds the engine's calls that can reach a method or the constructor of one of our subclasses."""

from __future__ import annotations

from collections.abc import Iterator

from ucm_adapt.check.resolve.names.definitions import Class, Function
from ucm_adapt.check.resolve.names.search import CallSite, Search
from ucm_adapt.check.resolve.names.signatures import Arguments, Signature
from ucm_adapt.check.resolve.types.evaluator import evaluate
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.resolve.types.values import Instance, Untyped, union_items
from ucm_adapt.check.source.syntax import dotted_name


class Callers:
    """Combines a search for calls by name with inference of each call's receiver."""

    def __init__(self, inference: Inference, search: Search) -> None:
        self._inference = inference
        self._program = inference.program
        self._search = search

    def rejected_call(self, cls: Class, ours: Signature, base: Function) -> str | None:
        """Describe an engine call that the base accepts and that the override in `cls` rejects.

        A call on a receiver of unknown type counts only if its argument is named like the
        parameter, and if no unrelated class has such a method and parameter.
        """
        theirs = base.bound_signature
        for site in self._search.calls_of(base.name):
            call = Arguments.of(site.node)
            for parameter, is_named in _extra_arguments(call, ours, theirs):
                reaches = self.reaches(site, cls)
                if reaches is None:
                    reaches = is_named and not self._matches_unrelated_method(base, parameter)
                if reaches:
                    return f"{site.where} passes `{parameter}`"
        return None

    def constructions(self, cls: Class) -> Iterator[CallSite]:
        """Yield the engine's calls of a value annotated as `type[Base]`, which may be `cls`."""
        for base in filter(self._program.in_engine, self._program.mro_classes(cls)):
            for site in self._search.calls_near_type_annotation(base):
                callee = site.node.func
                if (
                    dotted_name(callee) == "cls"
                    or self._program.resolve_expression(site.scope, callee) is base
                ):
                    continue
                if base in union_items(evaluate(self._inference, site.scope, callee)):
                    yield site

    def reaches(self, site: CallSite, cls: Class) -> bool | None:
        """Return whether the call's receiver may be a `cls`, or None if its type is unknown."""
        assert site.receiver
        receivers = union_items(evaluate(self._inference, site.scope, site.receiver))
        for receiver in receivers:
            if isinstance(receiver, Instance) and not receiver.via_super:
                receiver = receiver.cls
            if receiver in self._program.mro_classes(cls):
                return True
        return None if any(r is None or isinstance(r, Untyped) for r in receivers) else False

    def _matches_unrelated_method(self, base: Function, parameter: str) -> bool:
        """Return whether an unrelated class has a method of the same name with that parameter."""
        return any(
            method.signature.get(parameter) and base.parent not in self._program.mro(cls)
            for cls, method in self._search.methods_named(base.name)
        )


def _extra_arguments(
    call: Arguments, ours: Signature, base: Signature
) -> Iterator[tuple[str, bool]]:
    """Yield each parameter that the call passes and only the base accepts.

    Each comes with whether the call shows its name, as a keyword or as the name of a variable.
    """
    if len(call.positional) > len(base.positional):
        return
    if not all(map(base.takes_keyword, call.keywords)):
        return
    if not ours.star:
        placed = list(zip(call.positional, base.positional, strict=False))
        for given, slot in placed[len(ours.positional) :]:
            yield slot.name, given == slot.name.lstrip("_")
    yield from ((keyword, True) for keyword in call.keywords if not ours.takes_keyword(keyword))
