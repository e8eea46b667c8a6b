"""The code that is checked against a release: ours, with other packages' modules, or a plugin."""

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
class Part:
    """What gets one verdict."""

    name: str
    modules: tuple[str, ...]
    patches: matrix.Ranges | None = None
    # Another package's module is checked with those of this package that it imports.
    package: str | None = None


@dataclass(frozen=True)
class Subject:
    sources: Sources
    parts: tuple[Part, ...]
    # Our own code is held to all that it says; a plugin, to what would fail when it runs.
    strict: bool
    variants: matrix.Ranges = field(default_factory=dict)


def our_code(
    engine: matrix.Engine, extensions: Iterable[Extension] = (), package: Path | None = None
) -> Subject:
    """The adapter and the patch modules, read from `package` or from where we are installed."""
    package = package or Path(ucm_adapt.__file__).parent
    found = files.from_package(package, "ucm_adapt")
    if not (package / "patches").is_dir() and (package.parent / "patches").is_dir():
        found |= files.from_package(package.parent / "patches", PATCHES)
    adapter = tuple(sorted(name for name in found if within(name, f"ucm_adapt.{engine.name}")))
    parts = [Part(ADAPTER, adapter)] if adapter else []
    for name, ranges in engine.modules.items():
        module = f"{PATCHES}.{name}"
        if module not in found:
            raise MatrixError(f"{engine.name}.modules.{name}: there is no patches/{name}.py")
        parts.append(Part(name, (module,), ranges))
    for extension in extensions:
        top = extension.module.partition(".")[0]
        found |= files.from_package(extension.package, top)
        ranges = _declared_ranges(extension, found, engine.name)
        parts.append(Part(extension.name, (extension.module,), ranges, top))
    if not parts:
        raise MatrixError(f"{engine.name} has neither an adapter nor a module to check")
    return Subject(found, tuple(parts), strict=True, variants=engine.variants)


def plugin(found: Sources, engine: str, exclude: Sequence[str] = ()) -> Subject:
    """Each of a plugin's modules gets its own verdict."""
    if engine in found:
        raise TargetError(f"the plugin holds a package called {engine}: name only its own code")
    names = [name for name, file in found.items() if file.read]
    for pattern in exclude:
        if not any(fnmatch.fnmatchcase(file.path, pattern) for file in found.values()):
            raise TargetError(f"--exclude {pattern!r} matches none of the plugin's paths")
        names = [name for name in names if not fnmatch.fnmatchcase(found[name].path, pattern)]
    parts = tuple(Part(name, (name,)) for name in sorted(names))
    return Subject(found, parts, strict=False)


def _declared_ranges(extension: Extension, found: Sources, engine: str) -> matrix.Ranges:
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
