"""Guesses what replaced a missing symbol, for the "probably now …" in a finding.

A poor guess misleads, so there is often no suggestion.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from ucm_adapt.check.findings import Kind
from ucm_adapt.check.resolve.names.definitions import Class, Import, Module, Scope, Variable
from ucm_adapt.check.resolve.names.program import Program
from ucm_adapt.check.resolve.names.search import Search

_MAX_SUGGESTIONS = 2  # If more candidates are equally likely, none is suggested.
_MAX_DEFINING_MODULES = 12  # A name that more modules define is too common to follow.


def suggest_replacements(
    program: Program, search: Search, kind: Kind, symbol: str
) -> tuple[str, ...]:
    """Return the symbols to which `symbol` was probably renamed or moved."""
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
        renamed = [scope.symbol_of(other) for other in _similar_names(name, defined)]
        found = _moved_names(search, module, name) or renamed
    else:
        found = []
    found = [other for other in dict.fromkeys(found) if other != symbol]
    return tuple(found) if len(found) <= _MAX_SUGGESTIONS else ()


def _renamed_members(program: Program, cls: Class, name: str) -> list[str]:
    owners = {other: base for base in reversed(program.mro_classes(cls)) for other in base.names()}
    return [owners[other].symbol_of(other) for other in _similar_names(name, owners)]


def _moved_members(program: Program, search: Search, cls: Class, name: str) -> list[str]:
    """Find the member in a subclass of `cls`, or in the class of one of its fields.

    The same name in any other class is a coincidence.
    """
    declarations = (d for each in cls.names() for d in cls.members(each))
    annotated = (d.statement.text for d in declarations if isinstance(d, Variable) and d.annotation)
    field_types = {word for text in annotated for word in re.findall(r"\w+", text)}
    return [
        other.symbol_of(name)
        for other in search.classes_with(name)
        if other.name in field_types or cls in program.mro(other)
    ]


def _moved_names(search: Search, old: str, name: str) -> list[str]:
    """Find the nearest module that defines the name, and does not merely import it."""
    modules = search.modules_with(name)
    if len(modules) > _MAX_DEFINING_MODULES:
        return []
    owners = [m.name for m in modules if not all(isinstance(d, Import) for d in m.lookup(name))]
    return [f"{owner}:{name}" for owner in _nearest(old, owners)]


def _modules(search: Search, gone: str) -> list[str]:
    """Find a module of the same name in another package, or of a similar name in the same one."""
    package, _, last = gone.rpartition(".")
    split = [name.rpartition(".") for name in search.module_names]
    siblings = [name for parent, _, name in split if parent == package]
    same_name = [f"{parent}.{name}" for parent, _, name in split if name == last]
    return _nearest(gone, same_name) or [f"{package}.{s}" for s in _similar_names(last, siblings)]


def _nearest(old: str, modules: list[str]) -> list[str]:
    """Return the module whose path shares the most names with `old`, or none if there is a tie."""
    shared = {name: len(set(old.split(".")) & set(name.split("."))) for name in modules}
    most = max(shared.values(), default=0)
    nearest = [name for name in modules if shared[name] == most]
    return nearest if len(nearest) == 1 else []


def _similar_names(name: str, others: Iterable[str]) -> list[str]:
    """Return the names that have the same words as `name`, or else the one with a word more.

    Words may be reordered, made plural or spelled out, so `req_id` matches `request_ids`.
    """
    words = _words(name)
    extra_words = {}
    for other in dict.fromkeys(others):
        left = _words(other)
        if other == name or not words or not 0 <= len(left) - len(words) <= 1:
            continue
        for word in words:
            if (match := next((each for each in left if _is_same_word(word, each)), None)) is None:
                break
            left.remove(match)
        else:
            extra_words[other] = len(left)
    same, longer = (
        [other for other in extra_words if extra_words[other] == count] for count in (0, 1)
    )
    return same or (longer if len(longer) == 1 else [])


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)]


def _is_same_word(one: str, other: str) -> bool:
    short, long = sorted((one, other), key=len)
    return long in (short, f"{short}s") or (len(short) >= 3 and long.startswith(short))
