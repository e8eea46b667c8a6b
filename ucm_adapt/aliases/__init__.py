"""Keeps the import paths and names of earlier releases working. `table.py` lists them.

An import hook looks up each of our modules in that table. The old path of a module that has moved
gives the very same module object as its new path, so no module is ever run twice. Our own
source cannot use an old name by mistake, since mypy does not see them.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ucm_adapt.aliases.table import KEYWORDS, MEMBERS, MODULES, NAMES

_PREFIX = "ucm_adapt."
# The modules that are loaded as usual, and then get old names. A package counts if a module has
# moved out of it, since that module was one of its attributes.
_WITH_OLD_NAMES = {*NAMES, *MEMBERS, *KEYWORDS, *(path.rpartition(".")[0] for path in MODULES)}


def install() -> None:
    """Adds the import hook. It goes first, so that a stale folder cannot pass for an old path."""
    sys.meta_path.insert(0, _Finder())


class _Finder:
    """Answers only for the modules in the table."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        asked = name.removeprefix(_PREFIX)
        if (new_path := _moved_to(asked)) is not None:
            return ModuleSpec(name, _MovedModuleLoader(asked, new_path))  # type: ignore[arg-type]
        if asked not in _WITH_OLD_NAMES:
            return None
        for finder in sys.meta_path:
            # Before Python 3.12, a finder need not have this method.
            if isinstance(finder, _Finder) or not hasattr(finder, "find_spec"):
                continue
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = _OldNamesLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _MovedModuleLoader:
    """Puts today's module under an old path."""

    def __init__(self, old_path: str, new_path: str) -> None:
        self._old_path = old_path
        self._new_path = new_path

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        """The module is complete before it enters `sys.modules`, where other threads can see it."""
        module = _import(self._new_path)
        _add_old_names(module, self._old_path)
        self._own_spec = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._own_spec  # Python has just replaced it with the old path's


class _OldNamesLoader:
    """Has the usual loader run a module, and then adds the old names to it and to its classes."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        path = module.__name__.removeprefix(_PREFIX)
        _add_old_names(module, path)
        for class_name, members in MEMBERS.get(path, {}).items():
            for old, new in members.items():
                setattr(getattr(module, class_name), old, _OldMember(new))
        for function, keywords in KEYWORDS.get(path, {}).items():
            _accept_old_keywords(module, function, keywords)


class _OldMember:
    """A descriptor that reads and writes another attribute of the same object or class."""

    def __init__(self, dotted: str) -> None:
        *self._holders, self._name = dotted.split(".")

    def __get__(self, instance: object, owner: type) -> Any:
        start = owner if instance is None else instance
        return getattr(functools.reduce(getattr, self._holders, start), self._name)

    def __set__(self, instance: object, value: object) -> None:
        setattr(functools.reduce(getattr, self._holders, instance), self._name, value)

    def __delete__(self, instance: object) -> None:
        delattr(functools.reduce(getattr, self._holders, instance), self._name)


def _moved_to(path: str) -> str | None:
    """Today's path of a module that has moved, by itself or with its package."""
    if path in MODULES:
        return MODULES[path]
    package, _, name = path.rpartition(".")
    new_package = _moved_to(package) if package else None
    return None if new_package is None else f"{new_package}.{name}"


def _import(path: str) -> ModuleType:
    return importlib.import_module(_PREFIX + path)


def _add_old_names(module: ModuleType, old_path: str) -> None:
    """Gives the module a `__getattr__`, so that nothing is imported until a name is asked for."""
    names = NAMES.get(old_path, {})
    earlier_getattr = vars(module).get("__getattr__")

    def find(name: str) -> object:
        if name in names:
            path, _, new_name = names[name].rpartition(":")
            return getattr(_import(path) if path else module, new_name)
        if f"{old_path}.{name}" in MODULES:
            return _import(f"{old_path}.{name}")
        if earlier_getattr is not None:
            return earlier_getattr(name)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find


def _accept_old_keywords(module: ModuleType, dotted: str, keywords: Mapping[str, str]) -> None:
    """`dotted` is a function or a `Class.method`, by the name under which old code calls it."""
    class_name, _, name = dotted.rpartition(".")
    owner = getattr(module, class_name) if class_name else module
    function: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            kwargs = {keywords.get(key, key): value for key, value in kwargs.items()}
        return function(*args, **kwargs)

    is_bound = isinstance(vars(owner).get(name), (classmethod, staticmethod))
    setattr(owner, name, staticmethod(call) if is_bound else call)
