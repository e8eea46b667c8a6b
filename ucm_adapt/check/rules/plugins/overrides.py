"""Decides whether the engine ever calls a plugin's override in a way that the override rejects."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from ucm_adapt.check.resolve.names.definitions import Class, Function, Scope, Variable
from ucm_adapt.check.resolve.names.program import External
from ucm_adapt.check.resolve.names.search import CallSite, Search
from ucm_adapt.check.resolve.names.signatures import Arguments, accepts, misbinds
from ucm_adapt.check.resolve.types.callers import Callers
from ucm_adapt.check.resolve.types.evaluator import evaluate
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.resolve.types.reachability import enclosing_clauses
from ucm_adapt.check.resolve.types.values import Instance, union_items
from ucm_adapt.check.source.syntax import dotted_name


class OverrideCalls:
    """The calls that can reach an override whose signature differs from its base's.

    A plugin that also replaces a method's callers may give the method any signature.
    """

    def __init__(
        self, inference: Inference, search: Search, cls: Class, method: Function, base: Function
    ) -> None:
        self._inference = inference
        self._program = inference.program
        self._search = search
        self._callers = Callers(inference, search)
        self._cls = cls
        self._method = method
        self._base = base
        self._ours, self._theirs = method.bound_signature, base.bound_signature

    def suppression(self) -> str | None:
        """Return the reason why the mismatch is harmless, or None if an engine call would fail."""
        if _only_raises(self._method):
            return "it only raises"
        if _only_raises(self._base) and not _is_left_to_subclasses(self._base):
            return "the base only raises, so the engine does not call it"
        if not self._theirs.parameters and self._theirs.star and self._theirs.star_star:
            return "the base leaves the parameters to its subclasses"
        sites = list(self._engine_sites())
        plugin_drives = self._plugin_drives(sites)
        for site in sites:
            call = Arguments.of(site.node)
            fails = call.unpacks or not accepts(self._ours, call)
            if (fails or misbinds(self._ours, self._theirs, call)) and self._can_run(
                site, plugin_drives
            ):
                return None
        if plugin_drives:
            return "the plugin calls it itself, and no inherited method calls it otherwise"
        if sites:
            return "it takes each of the engine's calls that can reach it"
        return self._suppression_without_callers()

    def _suppression_without_callers(self) -> str | None:
        """Judge an override for which no call was found.

        The engine may still call it in a way that the search does not see, such as by name over
        RPC. So only the `forward` of a torch module can be suppressed.
        """
        assert isinstance(self._base.parent, Class)
        if self._method.name != "forward":
            return None
        is_protocol = External("typing.Protocol") in self._program.mro(self._base.parent)
        required = Arguments(
            tuple(p.name for p in self._theirs.positional if p.required), (), False
        )
        if is_protocol or self._is_built_by_plugin() or accepts(self._ours, required):
            return "whoever builds a module chooses how to call it"
        return None

    def _engine_sites(self) -> Iterator[CallSite]:
        """Yield the engine's calls that fit the base and may have this class as their receiver."""
        for site in self._search.calls_of(self._base.name):
            call = Arguments.of(site.node)
            reaches = accepts(self._theirs, call) and self._callers.reaches(site, self._cls)
            # Every torch module has a `forward`, so a call on an unknown receiver shows nothing.
            if reaches or (reaches is None and self._base.name != "forward"):
                yield site

    def _plugin_drives(self, engine_sites: list[CallSite]) -> bool:
        """Return whether the plugin is the one that calls the override.

        That is so if it makes a call that only the override accepts, or calls the method on a class
        that it constructs. A static method has no object, so there the evidence is a call from the
        plugin's subclass of the engine class that normally calls it.
        """
        callers = {_class_around(site.scope) for site in engine_sites}
        is_built = self._is_built_by_plugin()
        for site in self._search.calls_of(self._method.name, ours=True):
            call = Arguments.of(site.node)
            if self._forwards_engine_call(site) or not accepts(self._ours, call):
                continue
            only_override_accepts = not accepts(self._theirs, call)
            calling_class = None if self._method.has_receiver else _class_around(site.scope)
            takes_over = calling_class and not callers.isdisjoint(
                self._program.mro_classes(calling_class)
            )
            if (is_built or only_override_accepts or takes_over) and self._may_receive(site):
                return True
        return False

    def _forwards_engine_call(self, site: CallSite) -> bool:
        """Return whether the call is in another override of the method, which passes a call on."""
        owner = site.scope.parent
        is_sibling = isinstance(owner, Class) and self._base.parent in self._program.mro(owner)
        return is_sibling and site.scope.name == self._method.name

    def _plugin_calls(self, inherited: Function) -> bool:
        return any(
            accepts(inherited.bound_signature, Arguments.of(site.node)) and self._may_receive(site)
            for site in self._search.calls_of(inherited.name, ours=True)
        )

    def _may_receive(self, site: CallSite) -> bool:
        assert site.receiver
        receivers = union_items(evaluate(self._inference, site.scope, site.receiver))
        classes = [r.cls for r in receivers if isinstance(r, Instance)]
        mro = self._program.mro
        return not classes or any(
            self._cls in mro(other) or other in mro(self._cls) for other in classes
        )

    def _is_built_by_plugin(self) -> bool:
        family = [self._cls, *self._search.our_subclasses(self._cls)]
        return any(self._search.is_built_by_plugin(cls.name) for cls in family)

    def _can_run(self, site: CallSite, plugin_drives: bool, seen: tuple[Scope, ...] = ()) -> bool:
        """Return whether an engine call can still run on an instance of the plugin's class.

        A call on `self` is followed up through the callers of the method that makes it. `seen`
        holds the methods on the way, to end a recursion.
        """
        if self._is_disabled_by_flag(site):
            return False
        caller = _method_around(site.scope)
        if caller is None or not isinstance(caller.parent, Class):
            return not plugin_drives
        if not (site.receiver and dotted_name(site.receiver) in ("self", "cls")):
            if plugin_drives:
                return False
            overriding = self._search.our_subclasses(caller.parent, caller.name)
            replaced = any(self._replaces(each, caller) for each in overriding)
            return not (replaced and self._is_built_by_plugin())
        if caller in seen or self._replaces(self._cls, caller):
            return False
        if caller.name.startswith("__") or self._plugin_calls(caller):
            return True
        self._program.budget.spend(len(seen))
        sites = self._search.calls_of(caller.name)
        outer = [each for each in sites if self._callers.reaches(each, self._cls) is not False]
        return not outer or any(
            self._can_run(each, plugin_drives, (*seen, caller)) for each in outer
        )

    def _is_disabled_by_flag(self, site: CallSite) -> bool:
        """Return whether the call is under `if receiver.flag`, and the flag is always False."""
        receiver = dotted_name(site.receiver) if site.receiver else None
        for *_, clause in enclosing_clauses(site.scope.body, site.statement) if receiver else ():
            for test in _conjuncts(clause.node.test) if isinstance(clause.node, cst.If) else ():
                owner, _, name = (dotted_name(test) or "").rpartition(".")
                flag = self._program.member(self._cls, name) if owner == receiver else None
                if isinstance(flag, Variable) and flag.value and dotted_name(flag.value) == "False":
                    classes = self._program.mro_classes(self._cls)
                    if sum(len(each.members(name)) for each in classes) == 1:
                        return True
        return False

    def _replaces(self, cls: Class, inherited: Function) -> bool:
        """Return whether `cls` overrides `inherited` without calling it."""
        for ancestor in self._program.mro_classes(cls):
            if ancestor is inherited.parent:
                break
            for method in ancestor.lookup(inherited.name):
                if not any(s.contains(f".{inherited.name}(") for s in method.statement.walk()):
                    return True
        return False


def _only_raises(method: Function) -> bool:
    return [s.keyword for s in method.body if not s.text.startswith(("'", '"'))] == ["raise"]


def _is_left_to_subclasses(method: Function) -> bool:
    return method.is_abstract or "NotImplemented" in method.body[-1].text


def _conjuncts(test: cst.BaseExpression) -> list[cst.BaseExpression]:
    if isinstance(test, cst.BooleanOperation) and isinstance(test.operator, cst.And):
        return [*_conjuncts(test.left), *_conjuncts(test.right)]
    return [test]


def _class_around(scope: Scope) -> Class | None:
    method = _method_around(scope)
    return method.parent if method and isinstance(method.parent, Class) else None


def _method_around(scope: Scope) -> Function | None:
    while scope.parent and not isinstance(scope.parent, Class):
        scope = scope.parent
    return scope if isinstance(scope, Function) else None
