"""Applies the modules that the matrix selects for the installed engine, once per process."""

from __future__ import annotations

import importlib.util
from contextlib import ExitStack
from pathlib import Path

from ucm_adapt import log
from ucm_adapt.compat import matrix
from ucm_adapt.compat.registry import PatchModule, modules_for
from ucm_adapt.errors import CompatibilityError

# The patch modules that have been applied, by the engine's name.
_active: dict[str, list[PatchModule]] = {}


def activate(name: str) -> None:
    """Patches the engine called `name`. If this raises, nothing is left patched."""
    if name in _active:
        return
    _refuse_upstream()
    release = matrix.installed_release(name)
    modules = modules_for(matrix.load()[name], release)
    with ExitStack() as rollback:
        for module in modules:
            module.apply()
            rollback.callback(module.remove)
        rollback.pop_all()
    _active[name] = modules
    applied = ", ".join(module.name for module in modules) or "no module"
    log.logger.info("%s %s: applied %s", name, release, applied)


def deactivate(name: str) -> None:
    """Removes the patches from the engine called `name`, if it has any."""
    for module in reversed(_active.pop(name, [])):
        module.remove()


def is_active(name: str) -> bool:
    """Whether the engine called `name` has been activated, and still has all its patch modules.

    A module that does not fit removes itself when its target is imported, which can be long after
    `activate`. The engine may swallow the error of that import.
    """
    return name in _active and all(module.applied for module in _active[name])


def _refuse_upstream() -> None:
    """Refuses to patch an engine that upstream's package would patch as well."""
    spec = importlib.util.find_spec("ucm")
    for directory in (spec and spec.submodule_search_locations) or ():
        # Any directory called "ucm", such as a store, is importable, so look for upstream's files.
        if Path(directory, "integration").is_dir():
            raise CompatibilityError(
                f"Unified Cache Manager is installed in {directory}, and ENABLE_UCM_PATCH turns "
                "its patches on as well: uninstall it (its package is called uc-manager…)"
            )
