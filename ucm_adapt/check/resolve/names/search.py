"""Questions about a whole release. They read every file, so only a suspected break asks them."""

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

_STEPS_A_PATTERN = 100
_BYTES_A_STEP = 32_768


@dataclass(frozen=True)
class Site:
    """A call in the engine."""

    statement: Statement
    scope: Scope
    node: cst.Call

    @property
    def where(self) -> str:
        return f"{self.statement.path}:{self.statement.line}"

    @property
    def receiver(self) -> cst.BaseExpression | None:
        return self.node.func.value if isinstance(self.node.func, cst.Attribute) else None


class Search:
    def __init__(self, program: Program, sources: Sources, our_sources: Sources) -> None:
        self._program = program
        self._sources = sources
        self._our_sources = our_sources
        self._matches: dict[tuple[str, bool], list[str]] = {}
        self._calls: dict[tuple[Module, str], list[Site]] = {}
        self.module_names = sources.keys()

    def calls_of(self, method: str, ours: bool = False) -> Iterator[Site]:
        """Where the engine, or our code, calls a method of that name on any object."""
        pattern = rf"\.{method}\("
        for module in self._modules(method, pattern, ours):
            for site in self._sites(module, pattern):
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
            yield from self._sites(module, r"[\w)\]]\(")

    def methods_named(self, name: str) -> Iterator[tuple[Class, Function]]:
        for module in self._modules(name, rf"def {name}\("):
            for cls in _classes(module):
                yield from ((cls, d) for d in cls.lookup(name) if isinstance(d, Function))

    def subclass_with(self, base: Class, name: str, redefined: bool = False) -> Class | None:
        """A class, ours or the engine's, that derives from `base` and has the attribute.

        With `redefined`, it is ours and declares the attribute in its body.
        """
        in_engine = self._program.in_engine(base) and not redefined
        for ours in (True, False) if in_engine else (True,):
            for cls in self.classes_with(name, ours):
                derives = cls is not base and base in self._program.ancestry(cls)
                has = isinstance(self._program.member(cls, name), Definition)
                if derives and has and (cls.lookup(name) or not redefined):
                    return cls
        return None

    def subclass_without(self, method: Function) -> Class | None:
        """An engine class that implements others of its base's abstract methods, but not this."""
        base = method.parent
        assert isinstance(base, Class)
        for module in self._modules(base.name, rf"class \w+\(.*\b{base.name}\b"):
            for cls in _classes(module):
                if base in self._program.classes(cls)[1:2] and any(cls.methods()):
                    is_abstract = any(each.is_abstract for each in cls.methods())
                    if not is_abstract and self._program.member(cls, method.name) is method:
                        return cls
        return None

    def stand_ins(self, cls: Class, name: str) -> Iterator[Class]:
        """The plugin's classes that have the member, and act as `cls` without deriving from it.

        Such a class's name ends in the same word, and the two have a public method in common.
        """
        role = re.split(r"(?=[A-Z][a-z])", cls.name)[-1]
        methods = {m.name for base in self._program.classes(cls) for m in base.methods()}
        for other in self.classes_with(name, ours=True):
            if other.name.endswith(role) and cls not in self._program.ancestry(other):
                shared = methods & {method.name for method in other.methods()} - {name}
                if any(not each.startswith("_") for each in shared):
                    yield other

    def class_with(self, name: str) -> Class | None:
        found = (cls for ours in (True, False) for cls in self.classes_with(name, ours))
        return next(found, None)

    def classes_with(self, name: str, ours: bool = False) -> Iterator[Class]:
        for module in self._modules(name, _defining(name), ours):
            yield from (cls for cls in _classes(module) if cls.members(name))

    def our_subclasses(self, base: Class, method: str | None = None) -> Iterator[Class]:
        """The plugin's classes that derive from `base`, or only those that define the method."""
        word = f"def {method}(" if method else "class "
        for module in self._modules(word, re.escape(word), ours=True):
            for cls in _classes(module):
                self._program.budget.spend()
                if (not method or cls.lookup(method)) and base in self._program.ancestry(cls)[1:]:
                    yield cls

    def modules_with(self, name: str) -> list[Module]:
        """The engine's modules that seem to define the name."""
        return self._modules(name, rf"(?m)^(?:(?:async )?def |class )?{name}\b")

    def is_built_by_plugin(self, name: str) -> bool:
        """Whether it calls the class, or puts it in the place of another."""
        return bool(self._modules(name, rf"(?<!class )\b{name}\(|\.\w+ = {name}\s", ours=True))

    def is_set_once(self, name: str) -> bool:
        """Whether the plugin has a single place that could assign to the name."""
        pattern = rf"""\b{name} ?(?::[^=\n]{{1,80}})?\|?=[^=]|["']{name}["']"""
        modules = self._modules(name, pattern, ours=True)
        return sum(len(re.findall(pattern, module.file.text)) for module in modules) == 1

    def _sites(self, module: Module, pattern: str) -> list[Site]:
        if (module, pattern) not in self._calls:
            self._calls[module, pattern] = list(_sites(module, pattern))
        self._program.budget.spend(len(self._calls[module, pattern]))
        return self._calls[module, pattern]

    def _modules(self, word: str, pattern: str, ours: bool = False) -> list[Module]:
        if (pattern, ours) not in self._matches:
            needle, regex = word.encode(), re.compile(pattern.encode())
            sources = self._our_sources if ours else self._sources
            size = sum(len(file.data) for file in sources.values())
            self._program.budget.spend(_STEPS_A_PATTERN + size / _BYTES_A_STEP)
            self._matches[pattern, ours] = [
                name
                for name, file in sources.items()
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
    assigned = rf"(?:^[ \t]{{1,4}}|self\.){name} ?(?::|=[^=])"
    return rf"""(?m)def {name}\(|{assigned}|["']{name}["'],"""


def _classes(module: Module) -> Iterator[Class]:
    for statement in module.statements:
        if statement.keyword == "class":
            yield from (d for d in module.defined_by(statement) if isinstance(d, Class))


def _sites(module: Module, pattern: str) -> Iterator[Site]:
    for scope, statement in module.walk():
        if statement.keyword not in ("def", "class") and re.search(pattern, statement.text):
            for call in calls(statement.node):
                yield Site(statement, scope, call)
