"""Questions about a whole release. They read every file, so only a suspected break asks them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from ucm_adapt.check.definitions import Class, Definition, Function, Import, Module, Scope
from ucm_adapt.check.errors import SourceError
from ucm_adapt.check.findings import Kind
from ucm_adapt.check.program import Program
from ucm_adapt.check.sources import Sources
from ucm_adapt.check.syntax import operands

_MOST_HINTS = 3
_MOST_FILES = 12  # for a hint; the nearest are read first


@dataclass(frozen=True)
class Site:
    """A call in the engine."""

    where: str
    scope: Scope
    node: cst.Call

    @property
    def receiver(self) -> cst.BaseExpression | None:
        return self.node.func.value if isinstance(self.node.func, cst.Attribute) else None


class Search:
    def __init__(self, program: Program, sources: Sources, our_sources: Sources) -> None:
        self._program = program
        self._sources = sources
        self._our_sources = our_sources
        self._matches: dict[tuple[str, bool], list[str]] = {}

    def calls_of(self, method: str) -> Iterator[Site]:
        """Where the engine calls a method of that name on any object."""
        pattern = rf"\.{method}\("
        for module in self._modules(method, pattern):
            for site in _sites(module, pattern):
                if (
                    isinstance(callee := site.node.func, cst.Attribute)
                    and callee.attr.value == method
                ):
                    yield site

    def calls_beside_type_of(self, cls: Class) -> Iterator[Site]:
        """The calls in each module that has `type[cls]` in it, under that name or an alias."""
        alias = rf"(?m)^(\w+)(?:: *[\w.]+)? *= *{cls.name}\b"
        names = [cls.name]
        for module in self._modules(cls.name, alias):
            names += re.findall(alias, module.file.text)
        annotation = r"""[tT]ype\[["']?(?:\w+\.)*{}\b"""
        modules = (m for name in names for m in self._modules(name, annotation.format(name)))
        for module in dict.fromkeys(modules):
            yield from _sites(module, r"[\w)\]]\(")

    def methods_named(self, name: str) -> Iterator[tuple[Class, Function]]:
        for module in self._modules(name, rf"def {name}\("):
            for cls in _classes(module):
                yield from ((cls, d) for d in cls.lookup(name) if isinstance(d, Function))

    def subclass_with(self, base: Class, name: str) -> Class | None:
        """A class, ours or the engine's, that derives from `base` and has the attribute."""
        for ours in (True, False) if self._program.in_engine(base) else (True,):
            for module in self._modules(name, _defining(name), ours):
                for cls in _classes(module):
                    derives = cls.members(name) and base in self._program.ancestry(cls)
                    if derives and isinstance(self._program.member(cls, name), Definition):
                        return cls
        return None

    def successors(self, kind: Kind, symbol: str) -> tuple[str, ...]:
        """Where something that is gone probably is now."""
        module, _, path = symbol.partition(":")
        try:
            if kind is Kind.MODULE_GONE:
                namesakes = self._namesakes(module, path, in_class=False) if path else []
                return tuple(namesakes[:_MOST_HINTS]) or self._modules_like(module)
            *owners, name = path.split(".")
            namesakes = self._namesakes(module, name, in_class=bool(owners))
            similar = self._similar(module, owners, name)
        except SourceError as error:
            return (f"unknown ({error})",)
        ordered = [*similar, *namesakes] if owners else [*namesakes, *similar]
        return tuple(other for other in dict.fromkeys(ordered) if other != symbol)[:_MOST_HINTS]

    def _modules_like(self, gone: str) -> tuple[str, ...]:
        package, _, last = gone.rpartition(".")
        namesakes = [name for name in self._sources if name.endswith(f".{last}")]
        siblings = [n.rpartition(".")[2] for n in self._sources if n.rpartition(".")[0] == package]
        similar = [f"{package}.{name}" for name in _close(last, siblings)]
        return (*sorted(namesakes, key=lambda name: -_kinship(gone, name))[:2], *similar[:1])

    def _namesakes(self, near: str, name: str, in_class: bool) -> list[str]:
        found: list[Definition] = []
        pattern = _defining(name) if in_class else rf"(?m)^(?:(?:async )?def |class )?{name}\b"
        modules = sorted(self._modules(name, pattern), key=lambda m: -_kinship(near, m.name))
        for module in modules[:_MOST_FILES]:
            if not in_class:
                found += (d for d in module.lookup(name) if not isinstance(d, Import))
            elif len(modules) <= _MOST_HINTS or module.name == near:
                # A common attribute name in a far-away class says nothing.
                found += (d for cls in _classes(module) for d in cls.members(name))
        return [definition.symbol for definition in found]

    def _similar(self, module_name: str, owners: list[str], name: str) -> list[str]:
        scope: object = self._program.module(module_name)
        for owner in owners:
            scope = next(iter(scope.lookup(owner)), None) if isinstance(scope, Module) else None
        if isinstance(scope, Class):
            return [scope.symbol_of(close) for close in _close(name, scope.names())]
        if isinstance(scope, Module):
            defined = re.findall(r"(?m)^(?:(?:async )?def |class )?(\w+) ?[(:=]", scope.file.text)
            return [scope.symbol_of(close) for close in _close(name, defined)]
        return []

    def _modules(self, word: str, pattern: str, ours: bool = False) -> list[Module]:
        if (pattern, ours) not in self._matches:
            needle, regex = word.encode(), re.compile(pattern.encode())
            self._matches[pattern, ours] = [
                name
                for name, file in (self._our_sources if ours else self._sources).items()
                if needle in file.data and _on_a_line_with(needle, regex, file.data)
            ]
        modules = map(self._program.module, self._matches[pattern, ours])
        return [module for module in modules if isinstance(module, Module)]


def _on_a_line_with(needle: bytes, regex: re.Pattern[bytes], data: bytes) -> bool:
    """Searches only the lines that have the word, which is far faster than the whole file."""
    end = 0
    while (start := data.find(needle, end)) >= 0:
        end = data.find(b"\n", start) + 1 or len(data)
        if regex.search(data, data.rfind(b"\n", 0, start) + 1, end):
            return True
    return False


def _defining(name: str) -> str:
    return rf"(?m)def {name}\(|(?:^[ \t]{{1,4}}|self\.){name} ?(?::|=[^=])"


def _classes(module: Module) -> Iterator[Class]:
    for statement in module.statements:
        if statement.keyword == "class":
            yield from (d for d in module.defined_by(statement) if isinstance(d, Class))


def _sites(module: Module, pattern: str) -> Iterator[Site]:
    for scope, statement in module.walk():
        if statement.keyword not in ("def", "class") and re.search(pattern, statement.text):
            for call in _calls(statement.node):
                yield Site(f"{statement.path}:{statement.line}", scope, call)


def _calls(node: cst.CSTNode) -> Iterator[cst.Call]:
    if isinstance(node, cst.Call):
        yield node
    for operand in operands(node):
        yield from _calls(operand)


def _close(name: str, names: list[str]) -> list[str]:
    others = sorted(set(names) - {name}, key=lambda other: (len(other), other))
    extended = [other for other in others if f"_{name.strip('_')}_" in f"_{other}_"]
    return (difflib.get_close_matches(name, others, cutoff=0.75) or extended)[:2]


def _kinship(one: str, other: str) -> int:
    return len(set(one.split(".")) & set(other.split("."))) * 2 - len(other.split("."))
