"""Whether a plugin's override that differs from its base is ever called in the base's way."""

from __future__ import annotations

from collections.abc import Iterator

import libcst as cst

from ucm_adapt.check.resolve.names.definitions import Class, Function, Scope, Variable
from ucm_adapt.check.resolve.names.program import Foreign
from ucm_adapt.check.resolve.names.search import Search, Site
from ucm_adapt.check.resolve.names.signatures import Arguments, accepts, misreads
from ucm_adapt.check.resolve.types.callers import Callers
from ucm_adapt.check.resolve.types.evaluator import evaluate
from ucm_adapt.check.resolve.types.inference import Inference
from ucm_adapt.check.resolve.types.reachability import enclosing
from ucm_adapt.check.resolve.types.values import Instance, options
from ucm_adapt.check.source.syntax import dotted


class Override:
    """A plugin that replaces the callers of a method as well may give it any signature."""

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

    def excuse(self) -> str | None:
        if _only_raises(self._method):
            return "it only raises"
        if _only_raises(self._base) and not _is_left_to_subclasses(self._base):
            return "the base only raises, so the engine does not call it"
        if not self._theirs.parameters and self._theirs.star and self._theirs.star_star:
            return "the base leaves the parameters to its subclasses"
        sites = list(self._engine_sites())
        is_driven = self._is_driven(sites)
        for site in sites:
            call = Arguments.of(site.node)
            fails = call.unpacks or not accepts(self._ours, call)
            if (fails or misreads(self._ours, self._theirs, call)) and self._runs(site, is_driven):
                return None
        if is_driven:
            return "the plugin calls it itself, and no inherited method calls it otherwise"
        if sites:
            return "it takes each of the engine's calls that can reach it"
        return self._without_callers()

    def _without_callers(self) -> str | None:
        """The engine may call it in a way that we do not see, such as by name over RPC."""
        assert isinstance(self._base.parent, Class)
        if self._method.name != "forward":
            return None
        is_protocol = Foreign("typing.Protocol") in self._program.ancestry(self._base.parent)
        required = Arguments(
            tuple(p.name for p in self._theirs.positional if p.required), (), False
        )
        if is_protocol or self._is_built_by_plugin() or accepts(self._ours, required):
            return "whoever builds a module chooses how to call it"
        return None

    def _engine_sites(self) -> Iterator[Site]:
        for site in self._search.calls_of(self._base.name):
            call = Arguments.of(site.node)
            reaches = accepts(self._theirs, call) and self._callers.reaches(site, self._cls)
            # Modules are called, so whose `forward` an unknown receiver has is anyone's guess.
            if reaches or (reaches is None and self._base.name != "forward"):
                yield site

    def _is_driven(self, engine_sites: list[Site]) -> bool:
        """Whether the plugin calls it in a way of its own, or on an object that it has built.

        A static method has no object. There, the sign is a call in a subclass of its caller.
        """
        callers = {_class_around(site.scope) for site in engine_sites}
        is_built = self._is_built_by_plugin()
        for site in self._search.calls_of(self._method.name, ours=True):
            call = Arguments.of(site.node)
            if self._hands_on(site) or not accepts(self._ours, call):
                continue
            is_own_way = not accepts(self._theirs, call)
            home = None if self._method.has_receiver else _class_around(site.scope)
            takes_over = home and not callers.isdisjoint(self._program.classes(home))
            if (is_built or is_own_way or takes_over) and self._may_receive(site):
                return True
        return False

    def _hands_on(self, site: Site) -> bool:
        """Whether the call is in a sibling's override, which only passes the engine's call on."""
        owner = site.scope.parent
        is_sibling = isinstance(owner, Class) and self._base.parent in self._program.ancestry(owner)
        return is_sibling and site.scope.name == self._method.name

    def _plugin_calls(self, inherited: Function) -> bool:
        return any(
            accepts(inherited.bound_signature, Arguments.of(site.node)) and self._may_receive(site)
            for site in self._search.calls_of(inherited.name, ours=True)
        )

    def _may_receive(self, site: Site) -> bool:
        assert site.receiver
        receivers = options(evaluate(self._inference, site.scope, site.receiver))
        classes = [r.cls for r in receivers if isinstance(r, Instance)]
        ancestry = self._program.ancestry
        return not classes or any(
            self._cls in ancestry(other) or other in ancestry(self._cls) for other in classes
        )

    def _is_built_by_plugin(self) -> bool:
        family = [self._cls, *self._search.our_subclasses(self._cls)]
        return any(self._search.is_built_by_plugin(cls.name) for cls in family)

    def _runs(self, site: Site, is_driven: bool, seen: tuple[Scope, ...] = ()) -> bool:
        """Whether the engine's call can still run on such an object."""
        if self._is_opted_out(site):
            return False
        caller = _method_around(site.scope)
        if caller is None or not isinstance(caller.parent, Class):
            return not is_driven
        if not (site.receiver and dotted(site.receiver) in ("self", "cls")):
            if is_driven:
                return False
            rivals = self._search.our_subclasses(caller.parent, caller.name)
            replaced = any(self._replaces(rival, caller) for rival in rivals)
            return not (replaced and self._is_built_by_plugin())
        if caller in seen or self._replaces(self._cls, caller):
            return False
        if caller.name.startswith("__") or self._plugin_calls(caller):
            return True
        self._program.budget.spend(len(seen))
        sites = self._search.calls_of(caller.name)
        outer = [each for each in sites if self._callers.reaches(each, self._cls) is not False]
        return not outer or any(self._runs(each, is_driven, (*seen, caller)) for each in outer)

    def _is_opted_out(self, site: Site) -> bool:
        """Whether the call is behind a flag of its receiver that is False, as `supports_x` is."""
        receiver = dotted(site.receiver) if site.receiver else None
        for *_, clause in enclosing(site.scope.body, site.statement) if receiver else ():
            for test in _conjuncts(clause.node.test) if isinstance(clause.node, cst.If) else ():
                owner, _, name = (dotted(test) or "").rpartition(".")
                flag = self._program.member(self._cls, name) if owner == receiver else None
                if isinstance(flag, Variable) and flag.value and dotted(flag.value) == "False":
                    classes = self._program.classes(self._cls)
                    if sum(len(each.members(name)) for each in classes) == 1:
                        return True
        return False

    def _replaces(self, cls: Class, inherited: Function) -> bool:
        """Whether an override stands in its way that does not call it in turn."""
        for ancestor in self._program.classes(cls):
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
