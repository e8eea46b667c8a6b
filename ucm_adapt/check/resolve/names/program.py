"""Resolves names across our code and an engine's: imports, re-exports, bases and members."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import libcst as cst
from libcst.helpers import get_full_name_for_node

from ucm_adapt.check.findings import Kind
from ucm_adapt.check.limits import Budget
from ucm_adapt.check.resolve.names import external_bases
from ucm_adapt.check.resolve.names.definitions import (
    Class,
    Definition,
    Function,
    Import,
    Module,
    Scope,
    Variable,
)
from ucm_adapt.check.source.files import Sources, within

_PARAMETERS_A_STEP = 20


@dataclass(frozen=True)
class Foreign:
    """Something that is neither ours nor the engine's, such as `torch.Tensor`."""

    name: str
    origin: str | None = field(default=None, compare=False)  # see `values.declared_by`


@dataclass(frozen=True)
class Missing:
    """An engine symbol that is gone, or whose existence the source does not show."""

    kind: Kind
    symbol: str
    detail: str


Referent = Definition | Foreign | Missing


class Program:
    def __init__(self, engine: str, engine_sources: Sources, our_sources: Sources) -> None:
        self.engine = engine
        self._sources = {**our_sources, **engine_sources}
        self._modules: dict[str, Module] = {}
        self._ancestry: dict[Class, list[Class | Foreign | Missing]] = {}
        self._resolving: set[object] = set()
        self.budget = Budget()

    def in_engine(self, definition: Definition) -> bool:
        return within(definition.module.name, self.engine)

    def module(self, name: str) -> Module | Foreign | Missing:
        if name not in self._sources:
            if within(name, self.engine):
                return Missing(Kind.MODULE_GONE, name, "there is no such module")
            return Foreign(name.replace("typing_extensions", "typing"))
        if name not in self._modules:
            self._modules[name] = Module(name, self._sources[name])
        return self._modules[name]

    def export(self, module: Module, name: str, at_run_time: bool = True) -> Referent:
        """What `from module import name` gives, at the end of any chain of re-exports."""
        found = self._export(module, name, at_run_time)
        if isinstance(found, Missing) and not within(found.symbol.partition(":")[0], self.engine):
            return Foreign(f"{module.name}.{name}")
        return found

    def _export(self, module: Module, name: str, at_run_time: bool) -> Referent:
        symbol = module.symbol_of(name)
        if module.file.read is None:
            return Missing(Kind.COMPILED, symbol, "a compiled module does not list its names")
        # With a `__getattr__`, the names declared for type checkers are those that it serves.
        dynamic = bool(module.lookup("__getattr__"))
        bindings = _in_force(module.lookup(name))
        visible = [d for d in bindings if dynamic or not (at_run_time and d.typing_only)]
        found = self._choose(visible, at_run_time) or self._starred(module, name)
        if isinstance(found, (Definition, Foreign)):
            return found
        if f"{module.name}.{name}" in self._sources:
            return self.module(f"{module.name}.{name}")
        if found:
            return found
        if name in ("__name__", "__file__", "__path__", "__doc__", "__dict__", "__spec__"):
            return Foreign(f"types.ModuleType.{name}")
        if dynamic:
            return Missing(Kind.DYNAMIC, symbol, "only the module's __getattr__ could supply it")
        reason = "has it only under TYPE_CHECKING" if bindings else "has no such name"
        return Missing(Kind.NAME_GONE, symbol, f"the module {reason}")

    def follow(self, binding: Import, at_run_time: bool = True) -> Referent:
        source = self.module(binding.source)
        if binding.attribute is None or isinstance(source, Missing):
            return source
        if isinstance(source, Foreign):
            return Foreign(f"{source.name}.{binding.attribute}")
        return self.export(source, binding.attribute, at_run_time and not binding.typing_only)

    def resolve(self, scope: Scope, name: str) -> Referent | None:
        """What a bare name means in a scope, wherever in it the name is bound."""
        for enclosing in _enclosing(scope):
            if isinstance(enclosing, Function):
                self.budget.spend(len(enclosing.signature.parameters) / _PARAMETERS_A_STEP)
            if isinstance(enclosing, Function) and name in enclosing.signature.names:
                parameter = enclosing.signature.get(name)
                annotation = parameter.annotation if parameter else None
                return Variable(name, enclosing, enclosing.statement, enclosing, annotation)
            if found := self._choose(_in_force(enclosing.lookup(name)), at_run_time=False):
                return found
        if hasattr(builtins, name):
            return Foreign(f"builtins.{name}")
        return self._starred(scope.module, name)

    def denote(self, scope: Scope, node: cst.BaseExpression) -> Referent | None:
        """What a dotted name in a base list, a decorator or an annotation refers to."""
        if isinstance(node, cst.Name):
            return self.resolve(scope, node.value)
        if isinstance(node, cst.Attribute):
            owner, name = self.denote(scope, node.value), node.attr.value
            if isinstance(owner, Module):
                return self.export(owner, name, at_run_time=False)
            if isinstance(owner, Class):
                return self.member(owner, name)
            if isinstance(owner, Foreign):
                return Foreign(f"{owner.name}.{name}")
            return owner if isinstance(owner, Missing) else None
        return None

    def ancestry(self, cls: Class) -> list[Class | Foreign | Missing]:
        """The class and its bases, in the order in which attributes are looked up."""
        if cls not in self._ancestry:
            self._ancestry[cls] = [cls]  # ends a cycle
            chain = [a for base in cls.node.bases for a in self._lineage(cls, base.value)]
            self.budget.spend(len(chain))
            # A shared base comes after all that derive from it.
            self._ancestry[cls] = [cls, *reversed(dict.fromkeys(reversed(chain)))]
        return self._ancestry[cls]

    def forget_bases(self, classes: Iterable[Class]) -> None:
        """For classes whose methods run on objects of some other class."""
        self._ancestry = {cls: [cls] for cls in classes}

    def classes(self, cls: Class) -> list[Class]:
        return [ancestor for ancestor in self.ancestry(cls) if isinstance(ancestor, Class)]

    def engine_base(self, cls: Class) -> Class | None:
        """The first engine class in the ancestry, which may be the class itself."""
        return next(filter(self.in_engine, self.classes(cls)), None)

    def member(
        self, cls: Class, name: str, inherited: bool = False, static: bool = False
    ) -> Referent | None:
        """An attribute of the class or its instances. None: absent, but not the engine's doing.

        A `static` lookup, as of a patch's target, counts on no `__getattr__` and no unread base.
        """
        ancestry = self.ancestry(cls)[inherited:]
        for ancestor in ancestry:
            if isinstance(ancestor, Class):
                if found := self._choose(self._held(ancestor, name), at_run_time=False):
                    return _unaliased(found)
            elif isinstance(ancestor, Foreign) and name in external_bases.members(ancestor.name):
                return Foreign(f"{ancestor.name}.{name}")
        if hasattr(object, name) or external_bases.GENERATED.fullmatch(name):
            return Foreign(f"builtins.object.{name}")
        owner = self.engine_base(cls)
        if owner is None or any(isinstance(ancestor, Missing) for ancestor in ancestry):
            return None
        symbol = owner.symbol_of(name)
        for ancestor in () if static else ancestry:
            if isinstance(ancestor, Class) and ancestor.lookup("__getattr__"):
                detail = f"only {ancestor.name}.__getattr__ could supply it"
                return Missing(Kind.DYNAMIC, symbol, detail)
            if isinstance(ancestor, Foreign) and not external_bases.is_plain(ancestor.name):
                detail = f"only the base {ancestor.name}, which is not read, could supply it"
                return Missing(Kind.DYNAMIC, symbol, detail)
        kind = Kind.FIELD_GONE if self.is_record(owner) else Kind.ATTRIBUTE_GONE
        if any(isinstance(ancestor, Class) and ancestor.lookup(name) for ancestor in ancestry):
            return Missing(kind, symbol, "it is only an InitVar, or only under TYPE_CHECKING")
        return Missing(kind, symbol, f"neither {cls.name} nor a base of it has this")

    def defines(self, cls: Class, special: str) -> bool | None:
        """Whether Python finds a method such as `__len__`. None if the source does not show."""
        ancestry = self.ancestry(cls)
        for ancestor in ancestry:
            if isinstance(ancestor, Class) and ancestor.lookup(special):
                return True
            if isinstance(ancestor, Foreign) and special in external_bases.members(ancestor.name):
                return True
        others = (a for a in ancestry if not isinstance(a, Class))
        shown = all(isinstance(a, Foreign) and external_bases.is_known(a.name) for a in others)
        return False if shown else None

    def is_record(self, cls: Class) -> bool:
        """Whether its annotations are fields, from which a constructor is generated."""
        ancestry = self.ancestry(cls)
        if Foreign("typing.NamedTuple") in ancestry or Foreign("msgspec.Struct") in ancestry:
            return True
        for decorator in cls.statement.decorators:
            node = decorator.node.func if isinstance(decorator.node, cst.Call) else decorator.node
            assert cls.parent and isinstance(node, cst.BaseExpression)
            found = self.denote(cls.parent, node)
            if isinstance(found, Foreign) and found.name.endswith(".dataclass"):
                return True
            if isinstance(found, Function) and found.parent:
                overloads = [f for f in found.parent.lookup(found.name) if isinstance(f, Function)]
                if any("dataclass_transform" in f.decorators for f in overloads):
                    return True
        return False

    def _held(self, cls: Class, name: str) -> list[Definition]:
        """The member's bindings, unless none of them gives an engine object the attribute."""
        bindings = cls.members(name)
        if not self.in_engine(cls) or cls.lookup("__getattr__"):
            return bindings
        return [] if all(d.typing_only or _is_init_only(d) for d in bindings) else bindings

    def _lineage(self, cls: Class, node: cst.BaseExpression) -> list[Class | Foreign | Missing]:
        assert cls.parent
        base: Referent | None = Variable("", cls.parent, cls.statement, cls.parent, None, node)
        followed = set()
        while isinstance(base, Variable) and base.value and base not in followed:
            followed.add(base)
            value = base.value.value if isinstance(base.value, cst.Subscript) else base.value
            base = self.denote(base.scope, value)
            if base is cls:  # as in `class Layer(Layer)`, after an import of that name
                earlier = [d for d in cls.parent.lookup(cls.name) if d is not cls]
                base = self._choose(earlier, at_run_time=False) or cls
        if isinstance(base, Class):
            return self.ancestry(base)
        if isinstance(base, (Foreign, Missing)):
            return [base]
        return [Foreign(cst.Module([]).code_for_node(node))]

    def _choose(self, bindings: list[Definition], at_run_time: bool) -> Referent | None:
        """Of several bindings, the one that says most: not the `None` of a fallback, say."""
        missing = None
        self.budget.spend(1 + len(bindings))
        for binding in sorted(bindings, key=_rank):
            if not isinstance(binding, Import):
                return binding
            if binding in self._resolving:
                continue
            self._resolving.add(binding)
            try:
                found = self.follow(binding, at_run_time)
            finally:
                self._resolving.remove(binding)
            if not isinstance(found, Missing):
                return found
            missing = missing or found
        return missing

    def _starred(self, module: Module, name: str) -> Referent | None:
        if name.startswith("_") or (module, name) in self._resolving:
            return None
        self._resolving.add((module, name))
        try:
            unlisted = None
            for star in module.lookup("*"):
                assert isinstance(star, Import)
                self.budget.spend()
                source = self.module(star.source)
                if isinstance(source, Foreign):
                    detail = f"only `from {source.name} import *` could supply it"
                    unlisted = Missing(Kind.DYNAMIC, module.symbol_of(name), detail)
                elif isinstance(source, Module):
                    found = self.export(source, name)
                    if not isinstance(found, Missing):
                        return found
                    unlisted = found if found.kind is not Kind.NAME_GONE else unlisted
            return unlisted
        finally:
            self._resolving.remove((module, name))


def _enclosing(scope: Scope) -> Iterator[Scope]:
    yield scope
    while scope.parent:
        scope = scope.parent
        if not isinstance(scope, Class):
            yield scope


def _in_force(bindings: list[Definition]) -> list[Definition]:
    """Without the imports that a later class of the same name always replaces."""
    last = bindings[-1] if len(bindings) > 1 else None
    if isinstance(last, Class) and last.parent and last.statement in last.parent.body:
        return [binding for binding in bindings if not isinstance(binding, Import)]
    return bindings


def _is_init_only(binding: Definition) -> bool:
    annotation = binding.annotation if isinstance(binding, Variable) else None
    name = get_full_name_for_node(annotation) if annotation else None
    return (name or "").rpartition(".")[2] == "InitVar"


def _unaliased(member: Referent) -> Referent:
    """The method behind `old = new` in a class body."""
    if (
        isinstance(member, Variable)
        and member.scope is member.parent
        and isinstance(member.value, cst.Name)
    ):
        bindings = sorted(member.scope.lookup(member.value.value), key=_rank)
        return next((d for d in bindings if isinstance(d, Function)), member)
    return member


def _rank(binding: Definition) -> int:
    if isinstance(binding, Function) and binding.is_accessory:
        return 1
    if not isinstance(binding, Variable):
        return 0
    if binding.annotation:
        return 2
    is_none = isinstance(binding.value, cst.Name) and binding.value.value == "None"
    return 4 if is_none or binding.value is None else 3
