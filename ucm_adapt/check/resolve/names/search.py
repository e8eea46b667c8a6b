"""Searches a whole release or plugin, for example for every call of a method.

A search reads every file, so the rules use it only once they suspect a break. A regular expression
picks the candidate files, and only those are outlined.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from ucm_adapt.check.resolve.names.definitions import Class, Definition, Function, Module, Scope
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.source.files import Sources
from ucm_adapt.check.source.outline import Statement
from ucm_adapt.check.source.syntax import calls

_STEPS_PER_PATTERN = 100
_BYTES_PER_STEP = 32_768


@dataclass(frozen=True)
class CallSite:
    """A call, with the statement and the scope that it is in."""

    statement: Statement
    scope: Scope
    node: cst.Call

    @property
    def where(self) -> str:
        return f"{self.statement.path}:{self.statement.line}"

    @property
    def receiver(self) -> cst.BaseExpression | None:
        """The `a` of a method call `a.b()`, or None for any other call."""
        return self.node.func.value if isinstance(self.node.func, cst.Attribute) else None


class Search:
    """Searches the engine's sources, or with `ours=True` the sources of the checked code."""

    def __init__(self, program: Program, sources: Sources, our_sources: Sources) -> None:
        self._program = program
        self._sources = sources
        self._our_sources = our_sources
        self._matches: dict[tuple[str, bool], list[str]] = {}
        self._calls: dict[tuple[Module, str], list[CallSite]] = {}
        self.module_names = sources.keys()

    def calls_of(self, method: str, ours: bool = False) -> Iterator[CallSite]:
        """Yield each call of a method of that name, on any object."""
        pattern = rf"\.{method}\("
        for module in self._modules(method, pattern, ours):
            for site in self._sites(module, pattern):
                if (
                    isinstance(callee := site.node.func, cst.Attribute)
                    and callee.attr.value == method
                ):
                    yield site

    def calls_near_type_annotation(self, cls: Class) -> Iterator[CallSite]:
        """Yield every call in each engine module that has `type[cls]`, or that of an alias."""
        alias = rf"(?m)^(\w+)(?:: *[\w.]+)? *= *{cls.name}\b"
        names = [cls.name]
        for module in self._modules(cls.name, alias):
            names += re.findall(alias, module.file.text)
        annotation = r"""[tT]ype\[["']?(?:\w+\.)*{}\b"""
        modules = (m for name in names for m in self._modules(name, annotation.format(name)))
        for module in dict.fromkeys(modules):
            yield from self._sites(module, r"[\w)\]]\(")

    def methods_named(self, name: str) -> Iterator[tuple[Class, Function]]:
        """Yield each method of that name in the engine, with its class."""
        for module in self._modules(name, rf"def {name}\("):
            for cls in _classes(module):
                yield from ((cls, d) for d in cls.lookup(name) if isinstance(d, Function))

    def subclass_with(self, base: Class, name: str, redefined: bool = False) -> Class | None:
        """Find a subclass of `base` that has the attribute, in our code or the engine's.

        With `redefined`, the subclass must be ours and must declare the attribute in its body.
        """
        in_engine = self._program.in_engine(base) and not redefined
        for ours in (True, False) if in_engine else (True,):
            for cls in self.classes_with(name, ours):
                derives = cls is not base and base in self._program.mro(cls)
                has = isinstance(self._program.member(cls, name), Definition)
                if derives and has and (cls.lookup(name) or not redefined):
                    return cls
        return None

    def subclass_without(self, method: Function) -> Class | None:
        """Find a concrete, direct subclass in the engine that omits the abstract `method`."""
        base = method.parent
        assert isinstance(base, Class)
        for module in self._modules(base.name, rf"class \w+\(.*\b{base.name}\b"):
            for cls in _classes(module):
                if base in self._program.mro_classes(cls)[1:2] and any(cls.methods()):
                    is_abstract = any(each.is_abstract for each in cls.methods())
                    if not is_abstract and self._program.member(cls, method.name) is method:
                        return cls
        return None

    def duck_types(self, cls: Class, name: str) -> Iterator[Class]:
        """Yield the plugin's classes that have the member and imitate `cls` without inheriting.

        A class is taken to imitate another if both names end in the same word, as `NPURunner` and
        `GPURunner` do, and if they share a public method.
        """
        suffix = re.split(r"(?=[A-Z][a-z])", cls.name)[-1]
        methods = {m.name for base in self._program.mro_classes(cls) for m in base.methods()}
        for other in self.classes_with(name, ours=True):
            if other.name.endswith(suffix) and cls not in self._program.mro(other):
                shared = methods & {method.name for method in other.methods()} - {name}
                if any(not each.startswith("_") for each in shared):
                    yield other

    def class_with(self, name: str) -> Class | None:
        """Find any class that defines the member, in our code or the engine's."""
        found = (cls for ours in (True, False) for cls in self.classes_with(name, ours))
        return next(found, None)

    def classes_with(self, name: str, ours: bool = False) -> Iterator[Class]:
        for module in self._modules(name, _member_pattern(name), ours):
            yield from (cls for cls in _classes(module) if cls.members(name))

    def our_subclasses(self, base: Class, method: str | None = None) -> Iterator[Class]:
        """Yield the plugin's subclasses of `base`, or only those that define `method`."""
        word = f"def {method}(" if method else "class "
        for module in self._modules(word, re.escape(word), ours=True):
            for cls in _classes(module):
                self._program.budget.spend()
                if (not method or cls.lookup(method)) and base in self._program.mro(cls)[1:]:
                    yield cls

    def modules_with(self, name: str) -> list[Module]:
        """Return the engine's modules in which a top-level line starts by binding `name`."""
        return self._modules(name, rf"(?m)^(?:(?:async )?def |class )?{name}\b")

    def is_built_by_plugin(self, name: str) -> bool:
        """Return whether the plugin constructs the class, or assigns it to an attribute."""
        return bool(self._modules(name, rf"(?<!class )\b{name}\(|\.\w+ = {name}\s", ours=True))

    def is_set_once(self, name: str) -> bool:
        """Return whether exactly one place in the plugin could assign to `name`."""
        pattern = rf"""\b{name} ?(?::[^=\n]{{1,80}})?\|?=[^=]|["']{name}["']"""
        modules = self._modules(name, pattern, ours=True)
        return sum(len(re.findall(pattern, module.file.text)) for module in modules) == 1

    def _sites(self, module: Module, pattern: str) -> list[CallSite]:
        if (module, pattern) not in self._calls:
            self._calls[module, pattern] = list(_sites(module, pattern))
        self._program.budget.spend(len(self._calls[module, pattern]))
        return self._calls[module, pattern]

    def _modules(self, word: str, pattern: str, ours: bool = False) -> list[Module]:
        """Return the modules in which `pattern` matches on a line that contains `word`."""
        if (pattern, ours) not in self._matches:
            needle, regex = word.encode(), re.compile(pattern.encode())
            sources = self._our_sources if ours else self._sources
            size = sum(len(file.data) for file in sources.values())
            self._program.budget.spend(_STEPS_PER_PATTERN + size / _BYTES_PER_STEP)
            self._matches[pattern, ours] = [
                name
                for name, file in sources.items()
                if needle in file.data and _on_a_line_with(needle, regex, file.data)
            ]
        modules = map(self._program.module, self._matches[pattern, ours])
        return [module for module in modules if isinstance(module, Module)]


def _on_a_line_with(needle: bytes, regex: re.Pattern[bytes], data: bytes) -> bool:
    """Match only the lines that contain `needle`, which is far faster than the whole file."""
    end = 0
    while (start := data.find(needle, end)) >= 0:
        end = data.find(b"\n", start) + 1 or len(data)
        if regex.search(data, data.rfind(b"\n", 0, start) + 1, end):
            return True
    return False


def _member_pattern(name: str) -> str:
    """Return a pattern for a method, a field, a `self.name = …` or a registered buffer."""
    assigned = rf"(?:^[ \t]{{1,4}}|self\.){name} ?(?::|=[^=])"
    return rf"""(?m)def {name}\(|{assigned}|["']{name}["'],"""


def _classes(module: Module) -> Iterator[Class]:
    for statement in module.statements:
        if statement.keyword == "class":
            yield from (d for d in module.defined_by(statement) if isinstance(d, Class))


def _sites(module: Module, pattern: str) -> Iterator[CallSite]:
    for scope, statement in module.walk():
        if statement.keyword not in ("def", "class") and re.search(pattern, statement.text):
            for call in calls(statement.node):
                yield CallSite(statement, scope, call)
