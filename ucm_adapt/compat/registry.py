"""Finds the patch modules for a release, and applies each whole or not at all."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Iterator, Sequence
from importlib import metadata
from types import ModuleType
from typing import Any, NamedTuple

import wrapt
from packaging.version import Version

from ucm_adapt.compat import matrix
from ucm_adapt.compat.patch import Patch
from ucm_adapt.errors import CompatibilityError, MatrixError

ENTRY_POINT_GROUP = "ucm_adapt.patches"


class _Replacement(NamedTuple):
    """An attribute that now holds one of our wrappers, and what it held before."""

    owner: object  # A module or a class.
    name: str
    original: object  # None if the owner only inherited the attribute.
    wrapper: object


class PatchModule:
    """Those patches of one file that a release needs, which are applied and removed together."""

    def __init__(self, name: str, patches: Sequence[Patch]) -> None:
        self.name = name
        self.patches = tuple(patches)
        # Each `apply` makes a new list, and `remove` sets None. wrapt cannot unregister an import
        # hook, so each hook and wrapper keeps its list, and acts only while that list is this one.
        self._undo: list[_Replacement] | None = None

    @property
    def applied(self) -> bool:
        return self._undo is not None

    def apply(self) -> None:
        """Wraps each target now if its module has been imported, and otherwise at that import.

        If a target does not fit, all the patches are removed, and this call or that import raises.
        """
        if self.applied:
            return
        self._undo = []
        for patch in self.patches:
            hook = functools.partial(self._on_import, self._undo, patch)
            wrapt.register_post_import_hook(hook, patch.module)

    def remove(self) -> None:
        """Restores each target that has been wrapped."""
        undo, self._undo = self._undo or [], None
        for owner, name, original, ours in reversed(undo):
            # If someone has wrapped our wrapper, ours has to stay. It is disabled, so it only
            # calls the original.
            if vars(owner).get(name) is not ours:
                continue
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    def _on_import(self, undo: list[_Replacement], patch: Patch, module: ModuleType) -> None:
        if undo is not self._undo:
            return
        try:
            owner, name, target = _resolve(patch, module)
            function = (
                target.__func__ if isinstance(target, (classmethod, staticmethod)) else target
            )
            if not callable(function):
                raise CompatibilityError(f"{patch.target} is not a function")
            wrapper = patch.wrapper_for(function)
        except CompatibilityError as error:
            self.remove()
            raise CompatibilityError(f"module {self.name} does not fit: {error}") from None
        ours = wrapt.FunctionWrapper(target, wrapper, enabled=lambda: undo is self._undo)
        undo.append(_Replacement(owner, name, vars(owner).get(name), ours))
        setattr(owner, name, ours)


def _resolve(patch: Patch, module: ModuleType) -> tuple[object, str, Any]:
    """Returns the module or class that has the target, the target's name, and the target."""
    *path, name = patch.attribute.split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        return owner, name, inspect.getattr_static(owner, name)
    except AttributeError:
        raise CompatibilityError(f"{patch.target} does not exist") from None


def modules_for(engine: matrix.Engine, release: Version) -> list[PatchModule]:
    """Returns our patch modules and those of other packages, with the patches for `release`.

    A module with no patch for that release is left out.
    """
    modules = []
    for name, source, ranges in _sources(engine):
        patches = {p.name: p for p in vars(source).values() if isinstance(p, Patch)}
        for_engine = {p.name for p in patches.values() if p.module.partition(".")[0] == engine.name}
        if unmatched := sorted(for_engine ^ ranges.keys()):
            raise MatrixError(
                f"module {name}: {unmatched[0]!r} needs both a patch and a range for {engine.name}"
            )
        if chosen := matrix.selected(ranges, release):
            modules.append(PatchModule(name, [patches[patch] for patch in chosen]))
    return modules


def _sources(engine: matrix.Engine) -> Iterator[tuple[str, ModuleType, matrix.Ranges]]:
    """Yields each patch module's name, its Python module, and its patches' ranges of releases."""
    for name, ranges in engine.modules.items():
        yield name, importlib.import_module(f"ucm_adapt.patches.{name}"), ranges
    for entry in sorted(metadata.entry_points(group=ENTRY_POINT_GROUP), key=lambda e: e.name):
        source = entry.load()
        declared = vars(source).get("RANGES")
        if not isinstance(declared, dict):
            raise MatrixError(
                f'{entry.value}: a patch module needs RANGES = {{"ENGINE": {{"PATCH": "RANGE"}}}}'
            )
        where = f"{entry.value}: RANGES.{engine.name}"
        yield entry.name, source, matrix.parse_ranges(declared.get(engine.name, {}), where)
