"""Resolves names across our code and the engine's, through imports, re-exports and base classes."""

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

_PARAMETERS_PER_STEP = 20


@dataclass(frozen=True)
class External:
    """Something whose source is not read, because it is neither ours nor the engine's.

    An example is `torch.Tensor`.
    """

    name: str
    origin: str | None = field(default=None, compare=False)  # See `values.mark_origin`.


@dataclass(frozen=True)
class Missing:
    """An engine symbol that is gone, or that the source neither shows nor rules out."""

    kind: Kind
    symbol: str
    detail: str


Resolution = Definition | External | Missing


def is_our_function(found: object, symbol: str) -> bool:
    """Say whether a name resolved to `symbol`, such as "ucm_adapt.compat.matrix:flag".

    The function is External when another package is checked, since our sources are not read then.
    """
    if isinstance(found, Function):
        return found.symbol == symbol
    return found == External(symbol.replace(":", "."))


class Program:
    """The checked code and one engine release, seen as a single set of modules."""

    def __init__(self, engine: str, engine_sources: Sources, our_sources: Sources) -> None:
        self.engine = engine
        self._sources = {**our_sources, **engine_sources}
        self._modules: dict[str, Module] = {}
        self._mros: dict[Class, list[Class | External | Missing]] = {}
        self._resolving: set[object] = set()
        self.budget = Budget()

    def in_engine(self, definition: Definition) -> bool:
        return within(definition.module.name, self.engine)

    def module(self, name: str) -> Module | External | Missing:
        if name not in self._sources:
            if within(name, self.engine):
                return Missing(Kind.MODULE_GONE, name, "there is no such module")
            return External(name.replace("typing_extensions", "typing"))
        if name not in self._modules:
            self._modules[name] = Module(name, self._sources[name])
        return self._modules[name]

    def export(self, module: Module, name: str, at_run_time: bool = True) -> Resolution:
        """Resolve `from module import name`, to the end of any chain of re-exports.

        With `at_run_time`, a name that exists only under TYPE_CHECKING is missing. Only an engine
        symbol is ever Missing: a name that one of our own modules lacks is External.
        """
        found = self._export(module, name, at_run_time)
        if isinstance(found, Missing) and not within(found.symbol.partition(":")[0], self.engine):
            return External(f"{module.name}.{name}")
        return found

    def _export(self, module: Module, name: str, at_run_time: bool) -> Resolution:
        symbol = module.symbol_of(name)
        if module.file.read is None:
            return Missing(Kind.COMPILED, symbol, "a compiled module does not list its names")
        # A module with a `__getattr__` is taken to serve the names that it declares under
        # TYPE_CHECKING.
        dynamic = bool(module.lookup("__getattr__"))
        bindings = _unshadowed(module.lookup(name))
        visible = [d for d in bindings if dynamic or not (at_run_time and d.typing_only)]
        found = self._best_binding(visible, at_run_time) or self._star_imported(module, name)
        if isinstance(found, (Definition, External)):
            return found
        if f"{module.name}.{name}" in self._sources:
            return self.module(f"{module.name}.{name}")
        if found:
            return found
        if name in ("__name__", "__file__", "__path__", "__doc__", "__dict__", "__spec__"):
            return External(f"types.ModuleType.{name}")
        if dynamic:
            return Missing(Kind.DYNAMIC, symbol, "only the module's __getattr__ could supply it")
        reason = "has it only under TYPE_CHECKING" if bindings else "has no such name"
        return Missing(Kind.NAME_GONE, symbol, f"the module {reason}")

    def follow_import(self, binding: Import, at_run_time: bool = True) -> Resolution:
        """Return what an imported name refers to."""
        source = self.module(binding.source)
        if binding.attribute is None or isinstance(source, Missing):
            return source
        if isinstance(source, External):
            return External(f"{source.name}.{binding.attribute}")
        return self.export(source, binding.attribute, at_run_time and not binding.typing_only)

    def resolve(self, scope: Scope, name: str) -> Resolution | None:
        """Resolve a bare name in a scope, without regard to the order of its statements."""
        for enclosing in _enclosing(scope):
            if isinstance(enclosing, Function):
                self.budget.spend(len(enclosing.signature.parameters) / _PARAMETERS_PER_STEP)
            if isinstance(enclosing, Function) and name in enclosing.signature.names:
                parameter = enclosing.signature.get(name)
                annotation = parameter.annotation if parameter else None
                return Variable(name, enclosing, enclosing.statement, enclosing, annotation)
            if found := self._best_binding(_unshadowed(enclosing.lookup(name)), at_run_time=False):
                return found
        if hasattr(builtins, name):
            return External(f"builtins.{name}")
        return self._star_imported(scope.module, name)

    def resolve_expression(self, scope: Scope, node: cst.BaseExpression) -> Resolution | None:
        """Resolve a dotted name, as found in a base list, a decorator or an annotation."""
        if isinstance(node, cst.Name):
            return self.resolve(scope, node.value)
        if isinstance(node, cst.Attribute):
            owner, name = self.resolve_expression(scope, node.value), node.attr.value
            if isinstance(owner, Module):
                return self.export(owner, name, at_run_time=False)
            if isinstance(owner, Class):
                return self.member(owner, name)
            if isinstance(owner, External):
                return External(f"{owner.name}.{name}")
            return owner if isinstance(owner, Missing) else None
        return None

    def mro(self, cls: Class) -> list[Class | External | Missing]:
        """Return the class and its bases in method resolution order."""
        if cls not in self._mros:
            self._mros[cls] = [cls]  # This ends the recursion if the bases form a cycle.
            chain = [a for base in cls.node.bases for a in self._mro_of_base(cls, base.value)]
            self.budget.spend(len(chain))
            # A shared base comes after all the classes that derive from it.
            self._mros[cls] = [cls, *reversed(dict.fromkeys(reversed(chain)))]
        return self._mros[cls]

    def forget_bases(self, classes: Iterable[Class]) -> None:
        """Treat `classes` as having no bases, because their methods run on other objects."""
        self._mros = {cls: [cls] for cls in classes}

    def mro_classes(self, cls: Class) -> list[Class]:
        """Return those classes of the MRO whose source is read."""
        return [ancestor for ancestor in self.mro(cls) if isinstance(ancestor, Class)]

    def engine_base(self, cls: Class) -> Class | None:
        """Return the first engine class in the MRO, which may be `cls` itself."""
        return next(filter(self.in_engine, self.mro_classes(cls)), None)

    def member(
        self, cls: Class, name: str, inherited: bool = False, static: bool = False
    ) -> Resolution | None:
        """Look up an attribute of a class or its instances along the MRO.

        An absent attribute gives Missing if the class derives from an engine class. It gives None
        if the engine is not to blame, or if a base class is itself missing. `inherited` skips
        `cls`, as `super()` does. A `static` lookup, which is for a patch's target, does not allow
        that a `__getattr__` or an external base might supply the attribute.
        """
        mro = self.mro(cls)[inherited:]
        for ancestor in mro:
            if isinstance(ancestor, Class):
                if found := self._best_binding(
                    self._runtime_bindings(ancestor, name), at_run_time=False
                ):
                    return _unaliased(found)
            elif isinstance(ancestor, External) and name in external_bases.members(ancestor.name):
                return External(f"{ancestor.name}.{name}")
        if hasattr(object, name) or external_bases.GENERATED.fullmatch(name):
            return External(f"builtins.object.{name}")
        owner = self.engine_base(cls)
        if owner is None or any(isinstance(ancestor, Missing) for ancestor in mro):
            return None
        symbol = owner.symbol_of(name)
        for ancestor in () if static else mro:
            if isinstance(ancestor, Class) and ancestor.lookup("__getattr__"):
                detail = f"only {ancestor.name}.__getattr__ could supply it"
                return Missing(Kind.DYNAMIC, symbol, detail)
            if isinstance(ancestor, External) and not external_bases.lists_all_members(
                ancestor.name
            ):
                detail = f"only the base {ancestor.name}, which is not read, could supply it"
                return Missing(Kind.DYNAMIC, symbol, detail)
        kind = Kind.FIELD_GONE if self.is_dataclass_like(owner) else Kind.ATTRIBUTE_GONE
        if any(isinstance(ancestor, Class) and ancestor.lookup(name) for ancestor in mro):
            return Missing(kind, symbol, "it is only an InitVar, or only under TYPE_CHECKING")
        return Missing(kind, symbol, f"neither {cls.name} nor a base of it has this")

    def defines(self, cls: Class, special: str) -> bool | None:
        """Return whether the class has a special method such as `__len__`, or None if unknown."""
        mro = self.mro(cls)
        for ancestor in mro:
            if isinstance(ancestor, Class) and ancestor.lookup(special):
                return True
            if isinstance(ancestor, External) and special in external_bases.members(ancestor.name):
                return True
        others = (a for a in mro if not isinstance(a, Class))
        shown = all(
            isinstance(a, External) and external_bases.lists_special_methods(a.name) for a in others
        )
        return False if shown else None

    def is_dataclass_like(self, cls: Class) -> bool:
        """Return whether the class's constructor is generated from its annotated fields."""
        mro = self.mro(cls)
        if External("typing.NamedTuple") in mro or External("msgspec.Struct") in mro:
            return True
        for decorator in cls.statement.decorators:
            node = decorator.node.func if isinstance(decorator.node, cst.Call) else decorator.node
            assert cls.parent and isinstance(node, cst.BaseExpression)
            found = self.resolve_expression(cls.parent, node)
            if isinstance(found, External) and found.name.endswith(".dataclass"):
                return True
            if isinstance(found, Function) and found.parent:
                overloads = [f for f in found.parent.lookup(found.name) if isinstance(f, Function)]
                if any("dataclass_transform" in f.decorators for f in overloads):
                    return True
        return False

    def _runtime_bindings(self, cls: Class, name: str) -> list[Definition]:
        """Return a member's bindings, or none if an engine object lacks it at run time.

        That is so if each binding is an InitVar or is under TYPE_CHECKING.
        """
        bindings = cls.members(name)
        if not self.in_engine(cls) or cls.lookup("__getattr__"):
            return bindings
        return [] if all(d.typing_only or _is_init_only(d) for d in bindings) else bindings

    def _mro_of_base(
        self, cls: Class, node: cst.BaseExpression
    ) -> list[Class | External | Missing]:
        """Return the MRO of one base of `cls`, following aliases such as `Base = Other[int]`."""
        assert cls.parent
        base: Resolution | None = Variable("", cls.parent, cls.statement, cls.parent, None, node)
        followed = set()
        while isinstance(base, Variable) and base.value and base not in followed:
            followed.add(base)
            value = base.value.value if isinstance(base.value, cst.Subscript) else base.value
            base = self.resolve_expression(base.scope, value)
            if base is cls:  # In `class Layer(Layer)`, the base is an earlier import.
                earlier = [d for d in cls.parent.lookup(cls.name) if d is not cls]
                base = self._best_binding(earlier, at_run_time=False) or cls
        if isinstance(base, Class):
            return self.mro(base)
        if isinstance(base, (External, Missing)):
            return [base]
        return [External(cst.Module([]).code_for_node(node))]

    def _best_binding(self, bindings: list[Definition], at_run_time: bool) -> Resolution | None:
        """Resolve the most informative binding, such as an import and not its `None` fallback."""
        missing = None
        self.budget.spend(1 + len(bindings))
        for binding in sorted(bindings, key=_precedence):
            if not isinstance(binding, Import):
                return binding
            if binding in self._resolving:
                continue
            self._resolving.add(binding)
            try:
                found = self.follow_import(binding, at_run_time)
            finally:
                self._resolving.remove(binding)
            if not isinstance(found, Missing):
                return found
            missing = missing or found
        return missing

    def _star_imported(self, module: Module, name: str) -> Resolution | None:
        """Look for a name in the modules that `module` imports with `*`."""
        if name.startswith("_") or (module, name) in self._resolving:
            return None
        self._resolving.add((module, name))
        try:
            unlisted = None
            for star in module.lookup("*"):
                assert isinstance(star, Import)
                self.budget.spend()
                source = self.module(star.source)
                if isinstance(source, External):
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
    """Yield the scopes that Python searches for a name, which skip enclosing classes."""
    yield scope
    while scope.parent:
        scope = scope.parent
        if not isinstance(scope, Class):
            yield scope


def _unshadowed(bindings: list[Definition]) -> list[Definition]:
    """Drop the imports of a name if a later, unconditional class definition replaces them."""
    last = bindings[-1] if len(bindings) > 1 else None
    if isinstance(last, Class) and last.parent and last.statement in last.parent.body:
        return [binding for binding in bindings if not isinstance(binding, Import)]
    return bindings


def _is_init_only(binding: Definition) -> bool:
    annotation = binding.annotation if isinstance(binding, Variable) else None
    name = get_full_name_for_node(annotation) if annotation else None
    return (name or "").rpartition(".")[2] == "InitVar"


def _unaliased(member: Resolution) -> Resolution:
    """Return the method `new` for a class attribute that is defined as `old = new`."""
    if (
        isinstance(member, Variable)
        and member.scope is member.parent
        and isinstance(member.value, cst.Name)
    ):
        bindings = sorted(member.scope.lookup(member.value.value), key=_precedence)
        return next((d for d in bindings if isinstance(d, Function)), member)
    return member


def _precedence(binding: Definition) -> int:
    """Rank a binding by how much it says about the name. The lowest number wins."""
    if isinstance(binding, Function) and binding.is_overload_or_accessor:
        return 1
    if not isinstance(binding, Variable):
        return 0
    if binding.annotation:
        return 2
    is_none = isinstance(binding.value, cst.Name) and binding.value.value == "None"
    return 4 if is_none or binding.value is None else 3
