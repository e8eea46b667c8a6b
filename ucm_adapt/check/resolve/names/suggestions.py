"""Where something that is gone probably is now. A poor guess misleads, so there is often none."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ucm_adapt.check.findings import Kind
from ucm_adapt.check.resolve.names.definitions import Class, Import, Module, Scope, Variable
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.resolve.names.search import Search

_MOST_HINTS = 2  # of more that are equally likely, none is likely
_MOST_NAMESAKES = 12  # a name that is commoner says nothing


def successors(program: Program, search: Search, kind: Kind, symbol: str) -> tuple[str, ...]:
    module, _, path = symbol.partition(":")
    *owners, name = path.split(".")
    scope: object = program.module(module)
    for owner in owners:
        inside = scope.lookup(owner) if isinstance(scope, Scope) else []
        scope = next((each for each in inside if isinstance(each, Class)), None)
    if isinstance(scope, Class):
        found = _renamed_members(program, scope, name) or _moved_members(
            program, search, scope, name
        )
    elif kind is Kind.MODULE_GONE:
        found = _moved_names(search, module, name) if name else _modules(search, module)
    elif isinstance(scope, Module):
        defined = re.findall(r"(?m)^(?:(?:async )?def |class )?(\w+) ?[(:=]", scope.file.text)
        renamed = [scope.symbol_of(other) for other in _respellings(name, defined)]
        found = _moved_names(search, module, name) or renamed
    else:
        found = []
    found = [other for other in dict.fromkeys(found) if other != symbol]
    return tuple(found) if len(found) <= _MOST_HINTS else ()


def _renamed_members(program: Program, cls: Class, name: str) -> list[str]:
    homes = {other: base for base in reversed(program.classes(cls)) for other in base.names()}
    return [homes[other].symbol_of(other) for other in _respellings(name, homes)]


def _moved_members(program: Program, search: Search, cls: Class, name: str) -> list[str]:
    """The same name in a subclass, or in a part of the object. In any other class it is chance."""
    declarations = (d for each in cls.names() for d in cls.members(each))
    annotated = (d.statement.text for d in declarations if isinstance(d, Variable) and d.annotation)
    parts = {word for text in annotated for word in re.findall(r"\w+", text)}
    return [
        other.symbol_of(name)
        for other in search.classes_with(name)
        if other.name in parts or cls in program.ancestry(other)
    ]


def _moved_names(search: Search, old: str, name: str) -> list[str]:
    modules = search.modules_with(name)
    if len(modules) > _MOST_NAMESAKES:
        return []
    homes = [m.name for m in modules if not all(isinstance(d, Import) for d in m.lookup(name))]
    return [f"{home}:{name}" for home in _nearest(old, homes)]


def _modules(search: Search, gone: str) -> list[str]:
    package, _, last = gone.rpartition(".")
    split = [name.rpartition(".") for name in search.module_names]
    siblings = [name for parent, _, name in split if parent == package]
    namesakes = [f"{parent}.{name}" for parent, _, name in split if name == last]
    return _nearest(gone, namesakes) or [f"{package}.{s}" for s in _respellings(last, siblings)]


def _nearest(old: str, modules: list[str]) -> list[str]:
    """The module whose path shares most with the old one, unless others share as much."""
    shared = {name: len(set(old.split(".")) & set(name.split("."))) for name in modules}
    most = max(shared.values(), default=0)
    nearest = [name for name in modules if shared[name] == most]
    return nearest if len(nearest) == 1 else []


def _respellings(name: str, others: Iterable[str]) -> list[str]:
    """Names of the same words, reordered, inflected or spelled out; or else with one word more."""
    words = _words(name)
    spare = {}
    for other in dict.fromkeys(others):
        left = _words(other)
        if other == name or not words or not 0 <= len(left) - len(words) <= 1:
            continue
        for word in words:
            if (match := next((each for each in left if _is_same_word(word, each)), None)) is None:
                break
            left.remove(match)
        else:
            spare[other] = len(left)
    same, longer = ([other for other in spare if spare[other] == count] for count in (0, 1))
    return same or (longer if len(longer) == 1 else [])


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def _is_same_word(one: str, other: str) -> bool:
    short, long = sorted((one, other), key=len)
    return long in (short, f"{short}s") or (len(short) >= 3 and long.startswith(short))
