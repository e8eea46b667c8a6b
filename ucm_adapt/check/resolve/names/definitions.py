"""The symbol tables of modules, classes and functions, which are built from outlines on demand."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import libcst as cst
from libcst.helpers import get_full_name_for_node

from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.resolve.names.signatures import Signature
from ucm_adapt.check.source.files import SourceFile
from ucm_adapt.check.source.outline import Statement, outline

_TYPE_CHECKING = re.compile(r"if\s+(\w+\.)?TYPE_CHECKING\s*:")
_DEFINED_NAME = re.compile(r"(?:def|class|type)\s+(\w+)")
# A torch module can also set an attribute with `self.register_buffer("name", …)`.
_REGISTERED = re.compile(r"""self\.register_(?:buffer|parameter|module)\(\s*["'](\w+)["']""")
_PROPERTIES = {"property", "cached_property", "abstractproperty"}


@dataclass(eq=False)
class Definition:
    """One statement's binding of a name. It is `typing_only` under `if TYPE_CHECKING`."""

    name: str
    parent: Scope | None
    statement: Statement
    typing_only: bool = field(default=False, kw_only=True)

    @property
    def module(self) -> Module:
        assert self.parent
        return self.parent.module

    @property
    def symbol(self) -> str:
        """The full name, as in `package.module:Class.method`."""
        assert self.parent
        return self.parent.symbol_of(self.name)


@dataclass(eq=False)
class Variable(Definition):
    """A name that is bound by an assignment, a loop or a `with`, or that is a parameter."""

    scope: Scope  # The annotation and value are evaluated here. For `self.x`, it is the method.
    annotation: cst.BaseExpression | None = None
    value: cst.BaseExpression | None = None


@dataclass(eq=False)
class Import(Definition):
    """A name that is bound by `import source` or by `from source import attribute`."""

    source: str
    attribute: str | None  # This is None if the module itself is bound.


@dataclass(eq=False)
class Scope(Definition):
    """A definition with a body that binds further names: a module, a class or a function."""

    _defined: dict[Statement, list[Definition]] = field(default_factory=dict, init=False)
    _bindings: dict[str, list[Definition]] = field(default_factory=dict, init=False)

    @property
    def body(self) -> list[Statement]:
        return self.statement.body

    def symbol_of(self, name: str) -> str:
        return f"{self.symbol}.{name}"

    def lookup(self, name: str) -> list[Definition]:
        """Return each binding of `name` in this scope, in source order."""
        if name not in self._bindings:
            found = (d for each in self._candidates.get(name, ()) for d in self.defined_by(each))
            self._bindings[name] = [d for d in found if d.name == name]
        return self._bindings[name]

    def defined_by(self, statement: Statement) -> list[Definition]:
        """Return the definitions that one of this scope's statements makes."""
        if statement not in self._defined:
            self._defined[statement] = list(_definitions(self, statement))
            for definition in self._defined[statement]:
                definition.typing_only = self.statements[statement]
        return self._defined[statement]

    def walk(self) -> Iterator[tuple[Scope, Statement]]:
        """Yield each statement of this scope and its nested scopes, with the scope that runs it."""
        for statement in self.statements:
            yield self, statement
            if statement.keyword in ("def", "class"):
                for inner in self.defined_by(statement):
                    if isinstance(inner, Scope):
                        yield from inner.walk()

    @functools.cached_property
    def statements(self) -> dict[Statement, bool]:
        """The statements that run in this scope, each with whether it is under TYPE_CHECKING."""
        return dict(_flatten(self.body, typing_only=False))

    @functools.cached_property
    def decorators(self) -> set[str]:
        """The last name of each decorator, such as `setter` for `@size.setter`."""
        names = (get_full_name_for_node(d.node) or "" for d in self.statement.decorators)
        return {name.rpartition(".")[2] for name in names}

    @functools.cached_property
    def _candidates(self) -> dict[str, list[Statement]]:
        """The statements that may bind each name, so that a lookup parses no others."""
        index = defaultdict(list)
        for statement in self.statements:
            for word in _names_possibly_bound(statement):
                index[word].append(statement)
        return index


class Module(Scope):
    """A module. Its file is read and outlined when its body is first needed."""

    def __init__(self, name: str, file: SourceFile) -> None:
        super().__init__(name, None, Statement(file.path, 1, "", "", ""))
        self.file = file

    @property
    def module(self) -> Module:
        return self

    @property
    def symbol(self) -> str:
        return self.name

    @property
    def body(self) -> list[Statement]:
        if isinstance(self._outline, str):
            raise SourceError(self._outline)
        return self._outline

    @functools.cached_property
    def _outline(self) -> list[Statement] | str:
        try:
            return outline(self.file.path, self.file.text)
        except SourceError as error:
            return str(error)

    def symbol_of(self, name: str) -> str:
        return f"{self.name}:{name}"

    def absolute(self, node: cst.ImportFrom) -> str:
        """Return the absolute name of the module in a `from … import`, which may be relative."""
        named = [get_full_name_for_node(node.module) or ""] if node.module else []
        if not node.relative:
            return named[0]
        package = self.name.split(".")
        keep = len(package) - len(node.relative) + self.file.is_package
        return ".".join(package[: max(keep, 0)] + named)


class Class(Scope):
    """A class definition. Its lookups do not include base classes: see `Program.member`."""

    @property
    def node(self) -> cst.ClassDef:
        return cst.ensure_type(self.statement.node, cst.ClassDef)

    def methods(self) -> Iterator[Function]:
        for statement in self.statements:
            if statement.keyword == "def":
                yield from (d for d in self.defined_by(statement) if isinstance(d, Function))

    def members(self, name: str) -> list[Definition]:
        """Return the bindings in the class body, and then each `self.name = …` in its methods."""
        found = list(self.lookup(name))
        for method, statement in self._assignments.get(name, ()):
            if _REGISTERED.match(statement.text):
                found.append(Variable(name, self, statement, method))
            for target, annotation, value in assignments(statement.node):
                if get_full_name_for_node(target) in (f"self.{name}", f"cls.{name}"):
                    found.append(Variable(name, self, statement, method, annotation, value))
        return found

    def names(self) -> list[str]:
        """Return the name of every member that the class itself defines."""
        in_body = (d.name for statement in self.statements for d in self.defined_by(statement))
        return list(dict.fromkeys([*in_body, *filter(self.members, self._assignments)]))

    @functools.cached_property
    def _assignments(self) -> dict[str, list[tuple[Function, Statement]]]:
        index = defaultdict(list)
        for method in self.methods():
            for statement in method.statements:
                for name in re.findall(r"\b(?:self|cls)\.(\w+)\b(?![.\[])", statement.targets):
                    index[name].append((method, statement))
                if registered := _REGISTERED.match(statement.text):
                    index[registered[1]].append((method, statement))
        return index


class Function(Scope):
    """A function, a method or a property."""

    @property
    def node(self) -> cst.FunctionDef:
        return cst.ensure_type(self.statement.node, cst.FunctionDef)

    @property
    def is_async(self) -> bool:
        return self.statement.text.startswith("async")

    @functools.cached_property
    def is_generator(self) -> bool:
        return any(statement.contains("yield") for statement in self.statements)

    @property
    def is_property(self) -> bool:
        return bool(self.decorators & _PROPERTIES)

    @property
    def is_abstract(self) -> bool:
        return any(name.startswith("abstract") for name in self.decorators)

    @property
    def is_overload_or_accessor(self) -> bool:
        """Whether this is an overload, a setter or a deleter, and so not the main definition."""
        return bool(self.decorators & {"overload", "setter", "deleter"})

    @property
    def has_receiver(self) -> bool:
        """Whether the first parameter is `self` or `cls`."""
        return isinstance(self.parent, Class) and "staticmethod" not in self.decorators

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature.of(self.node.params)

    @property
    def bound_signature(self) -> Signature:
        """The signature as a caller sees it, without `self` or `cls`."""
        return self.signature.bound() if self.has_receiver else self.signature


def assignments(
    node: cst.CSTNode,
) -> Iterator[tuple[cst.BaseExpression, cst.BaseExpression | None, cst.BaseExpression | None]]:
    """Yield each target of an assignment, with its annotation and its value.

    A target that is unpacked from a tuple has neither.
    """
    if isinstance(node, cst.AnnAssign):
        yield node.target, node.annotation.annotation, node.value
    elif isinstance(node, cst.Assign):
        for target in node.targets:
            if isinstance(target.target, (cst.Tuple, cst.List)):
                yield from ((part, None, None) for part in _unpacked(target.target))
            else:
                yield target.target, None, node.value


def _unpacked(target: cst.BaseExpression) -> Iterator[cst.BaseExpression]:
    if isinstance(target, (cst.Tuple, cst.List)):
        for element in target.elements:
            yield from _unpacked(element.value)
    else:
        yield target


def _flatten(body: list[Statement], typing_only: bool) -> Iterator[tuple[Statement, bool]]:
    for statement in body:
        yield statement, typing_only
        if statement.body and statement.keyword not in ("def", "class"):
            guarded = typing_only or bool(_TYPE_CHECKING.match(statement.text))
            yield from _flatten(statement.body, guarded)


def _names_possibly_bound(statement: Statement) -> set[str]:
    """Return a superset of the names that a statement binds, without parsing it."""
    if statement.keyword in ("def", "class", "type"):
        if named := _DEFINED_NAME.search(statement.text, endpos=200):
            return {named[1]}
    elif statement.keyword in ("import", "from", "for", "with"):
        return set(re.findall(r"\w+|\*", statement.text))
    return set(re.findall(r"(?<![.\w])\w+\b(?![.\[])", statement.targets))


def _definitions(scope: Scope, statement: Statement) -> Iterator[Definition]:
    words = _names_possibly_bound(statement)
    if statement.keyword in ("def", "class"):
        kind = Function if statement.keyword == "def" else Class
        yield from (kind(name, scope, statement) for name in words)
        return
    node = statement.node if words else None
    if isinstance(node, cst.Import):
        for alias in node.names:
            name, source = alias.evaluated_alias, alias.evaluated_name
            top = source.partition(".")[0]
            yield Import(name or top, scope, statement, source if name else top, None)
    elif isinstance(node, cst.ImportFrom):
        source = scope.module.absolute(node)
        if isinstance(node.names, cst.ImportStar):
            yield Import("*", scope, statement, source, None)
            return
        for alias in node.names:
            name = alias.evaluated_alias or alias.evaluated_name
            yield Import(name, scope, statement, source, alias.evaluated_name)
    elif isinstance(node, cst.TypeAlias):
        yield Variable(node.name.value, scope, statement, scope, None, node.value)
    elif node:
        bound = list(assignments(node))
        if isinstance(node, cst.For):
            bound += [(part, None, None) for part in _unpacked(node.target)]
        elif isinstance(node, cst.With):
            bound += [(item.asname.name, None, None) for item in node.items if item.asname]
        for target, annotation, value in bound:
            if isinstance(target, cst.Name):
                yield Variable(target.value, scope, statement, scope, annotation, value)
