"""Reads `compat_matrix.toml`, which says what applies to which engine release.

It gives a range of releases to each patch, flag and variant. A *flag* is a fact about a release,
and a *variant* is one of several functions that do the same job on different releases.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

import ucm_adapt
from ucm_adapt.errors import CompatibilityError, MatrixError
from ucm_adapt.inputs import read_toml

FILE_NAME = "compat_matrix.toml"

Ranges = Mapping[str, SpecifierSet]
_Function = TypeVar("_Function", bound=Callable[..., object])


def selected(ranges: Ranges, release: Version) -> list[str]:
    """The names whose range holds the release. Local, pre- and dev-release tags play no part."""
    return [name for name, span in ranges.items() if span.contains(release.base_version)]


@dataclass(frozen=True)
class Engine:
    """One engine's table. `name` is its distribution, its import name and our adapter's name."""

    name: str
    tested: tuple[Version, ...]  # oldest first
    modules: Mapping[str, Ranges]
    variants: Ranges
    checked: tuple[Version, ...] = ()  # in place of `tested`, for an engine that is never run
    flags: Ranges = field(default_factory=dict)

    @property
    def static_only(self) -> bool:
        """Whether the engine's releases have only passed the static check, and have never run."""
        return not self.tested

    @property
    def releases(self) -> tuple[Version, ...]:
        return self.tested or self.checked

    def is_tested(self, release: Version) -> bool:
        return Version(release.public) in self.tested

    def flag_values(self, release: Version) -> dict[str, bool]:
        """Whether each flag is true for the release."""
        true_flags = selected(self.flags, release)
        return {name: name in true_flags for name in self.flags}

    def is_too_old(self, release: Version) -> bool:
        return release.release[:2] < self.releases[0].release[:2]


def load(path: Path | None = None) -> dict[str, Engine]:
    """The engines in the matrix at `path`, or in the one that we were installed with."""
    path = path or _installed_matrix()
    try:
        tables = read_toml(path)
    except (OSError, ValueError) as error:
        raise MatrixError(f"{path}: {error}") from error
    if not tables:
        raise MatrixError(f"{path}: names no engine")
    return {name: _engine(name, table, f"{path}: {name}") for name, table in tables.items()}


def parse_ranges(table: object, where: str) -> dict[str, SpecifierSet]:
    ranges = {}
    for name, text in _table(table, where).items():
        problem = MatrixError(f'{where}.{name}: expected a range such as ">=1.2,<2", not {text!r}')
        if not isinstance(text, str) or not text.strip():
            raise problem
        try:
            ranges[name] = SpecifierSet(text)
        except InvalidSpecifier as error:
            raise problem from error
    return ranges


def is_installed(engine: str) -> bool:
    return bool(list(metadata.distributions(name=engine)))


@functools.cache
def installed_release(engine: str) -> Version:
    try:
        return Version(metadata.version(engine))
    except metadata.PackageNotFoundError:
        raise CompatibilityError(f"{engine} is not installed in {sys.prefix}") from None
    except InvalidVersion as error:
        raise CompatibilityError(f"cannot tell which {engine} is installed: {error}") from error


def flag(engine: str, name: str) -> bool:
    """Whether the installed release is in the range of `[ENGINE.flags]` that has this name.

    Pass string literals, so that `ucm-adapt check` can leave out the code that a flag rules out.
    """
    values = _installed_flags(engine)
    if name not in values:
        raise MatrixError(f"{FILE_NAME} has no flag {name!r} in [{engine}.flags]")
    return values[name]


def variant(engine: str, *candidates: _Function) -> _Function:
    """The one function whose name the matrix selects for the installed release."""
    release = installed_release(engine)
    names = selected(load()[engine].variants, release)
    chosen = [function for function in candidates if function.__name__ in names]
    if len(chosen) != 1:
        raise CompatibilityError(
            f"{FILE_NAME} selects {len(chosen)} of the variants "
            f"{', '.join(function.__name__ for function in candidates)} for {engine} {release}, "
            "and exactly one is needed: is this release supported?"
        )
    return chosen[0]


@functools.cache
def _installed_flags(engine: str) -> dict[str, bool]:
    """An adapter tests its first flag at start-up, so no later test has to read the file."""
    return load()[engine].flag_values(installed_release(engine))


def _installed_matrix() -> Path:
    package = Path(ucm_adapt.__file__).parent
    # A wheel has it inside the package; an editable install uses the checkout's own.
    return package / FILE_NAME if (package / FILE_NAME).exists() else package.parent / FILE_NAME


def _table(value: object, where: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise MatrixError(f"{where}: expected a table, not {value!r}")
    return value


def _engine(name: str, value: object, where: str) -> Engine:
    if not name.isidentifier():
        raise MatrixError(f"{where}: an engine's name must be that of its top-level package")
    table = _table(value, where)
    if unknown := sorted(table.keys() - {"tested", "checked", "modules", "flags", "variants"}):
        raise MatrixError(
            f"{where}: unknown key {unknown[0]!r}; use tested, checked, modules, flags or variants"
        )
    if "tested" in table and "checked" in table:
        raise MatrixError(f"{where}: give tested or checked, not both")
    modules = {
        module: parse_ranges(ranges, f"{where}.modules.{module}")
        for module, ranges in _table(table.get("modules", {}), f"{where}.modules").items()
    }
    variants = parse_ranges(table.get("variants", {}), f"{where}.variants")
    flags = parse_ranges(table.get("flags", {}), f"{where}.flags")
    if "checked" in table:
        checked = _releases(table["checked"], f"{where}.checked")
        return Engine(name, (), modules, variants, checked, flags)
    tested = _releases(table.get("tested"), f"{where}.tested")
    return Engine(name, tested, modules, variants, flags=flags)


def _releases(listed: object, where: str) -> tuple[Version, ...]:
    if not listed or not isinstance(listed, list) or not all(isinstance(v, str) for v in listed):
        raise MatrixError(f'{where}: expected a list such as ["1.2.0"], not {listed!r}')
    try:
        return tuple(sorted({Version(text) for text in listed}))
    except InvalidVersion as error:
        raise MatrixError(f"{where}: {error}") from error
