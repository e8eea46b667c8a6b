"""Lists the code that is checked against a release: ucm-adapt itself, or someone's plugin."""

from __future__ import annotations

import ast
import fnmatch
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import libcst as cst

import ucm_adapt
from ucm_adapt.check.errors import TargetError
from ucm_adapt.check.resolve.names.definitions import Module, Variable
from ucm_adapt.check.source import files
from ucm_adapt.check.source.environment import Extension
from ucm_adapt.check.source.files import Sources, within
from ucm_adapt.compat import matrix
from ucm_adapt.errors import MatrixError

ADAPTER = "adapter"
PATCHES = "ucm_adapt.patches"


@dataclass(frozen=True)
class Component:
    """The modules that share one verdict: the adapter, a patch module or a plugin's module."""

    name: str
    modules: tuple[str, ...]
    patches: matrix.Ranges | None = None
    # For another package's patch module, this is its top-level package. The modules that it imports
    # from there are checked with it.
    package: str | None = None


@dataclass(frozen=True)
class Project:
    """All the code under check, divided into components."""

    sources: Sources
    components: tuple[Component, ...]
    # In strict mode, which is for our own code, every finding counts. A plugin is broken only by
    # what would fail when it runs.
    strict: bool
    variants: matrix.Ranges = field(default_factory=dict)


def our_code(
    engine: matrix.Engine, extensions: Iterable[Extension] = (), package: Path | None = None
) -> Project:
    """Return the adapter, our patch modules and the patch modules of other packages.

    Our sources are read from the directory `package`, which by default is the installed ucm_adapt.
    """
    package = package or Path(ucm_adapt.__file__).parent
    found = files.from_package(package, "ucm_adapt")
    if not (package / "patches").is_dir() and (package.parent / "patches").is_dir():
        found |= files.from_package(package.parent / "patches", PATCHES)
    adapter = tuple(sorted(name for name in found if within(name, f"ucm_adapt.{engine.name}")))
    components = [Component(ADAPTER, adapter)] if adapter else []
    for name, ranges in engine.modules.items():
        module = f"{PATCHES}.{name}"
        if module not in found:
            raise MatrixError(f"{engine.name}.modules.{name}: there is no patches/{name}.py")
        components.append(Component(name, (module,), ranges))
    for extension in extensions:
        top = extension.module.partition(".")[0]
        found |= files.from_package(extension.package, top)
        ranges = _declared_ranges(extension, found, engine.name)
        components.append(Component(extension.name, (extension.module,), ranges, top))
    if not components:
        raise MatrixError(f"{engine.name} has neither an adapter nor a module to check")
    return Project(found, tuple(components), strict=True, variants=engine.variants)


def plugin(found: Sources, engine: str, exclude: Sequence[str] = ()) -> Project:
    """Return a plugin, with each of its Python modules as a component."""
    if engine in found:
        raise TargetError(f"the plugin holds a package called {engine}: name only its own code")
    names = [name for name, file in found.items() if file.read]
    for pattern in exclude:
        if not any(fnmatch.fnmatchcase(file.path, pattern) for file in found.values()):
            raise TargetError(f"--exclude {pattern!r} matches none of the plugin's paths")
        names = [name for name in names if not fnmatch.fnmatchcase(found[name].path, pattern)]
    components = tuple(Component(name, (name,)) for name in sorted(names))
    return Project(found, components, strict=False)


def _declared_ranges(extension: Extension, found: Sources, engine: str) -> matrix.Ranges:
    """Read the `RANGES` of another package's patch module, without importing the module."""
    shape = '{"ENGINE": {"PATCH": "RANGE"}}'
    problem = MatrixError(f"{extension.module}: a patch module needs a literal RANGES = {shape}")
    if extension.module not in found:
        raise TargetError(f"{extension.package} has no module {extension.module}")
    bindings = Module(extension.module, found[extension.module]).lookup("RANGES")
    if not (bindings and isinstance(last := bindings[-1], Variable) and last.value):
        raise problem
    try:
        declared = ast.literal_eval(cst.Module([]).code_for_node(last.value))
    except (ValueError, TypeError) as error:
        raise problem from error
    if not isinstance(declared, dict):
        raise problem
    return matrix.parse_ranges(declared.get(engine, {}), f"{extension.module}: RANGES.{engine}")
