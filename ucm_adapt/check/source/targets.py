"""Opens a target, which is the wheel, directory or requirement that the user names."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from ucm_adapt.check.errors import TargetError
from ucm_adapt.check.source import files, wheels
from ucm_adapt.check.source.environment import Environment
from ucm_adapt.check.source.files import Sources, within

_VERSION = re.compile(r"""(?m)^__version__\s*=(?:\s*\w+\s*=)?\s*['"]([^'"]+)['"]""")


@dataclass(frozen=True)
class Release:
    """The sources of one version of an engine. `origin` says where they were found."""

    engine: str
    version: Version
    origin: str
    sources: Sources


def installed_releases(environment: Environment, engines: Collection[str]) -> list[Release]:
    releases = []
    for engine, installed in environment.engines.items():
        # A stray directory with the engine's name imports too, as a namespace package.
        if engine in engines and (installed.location / "__init__.py").is_file():
            found = files.from_package(installed.location, engine)
            version = installed.version or _stated_version(engine, found)
            releases.append(_release(engine, version, str(installed.location), found))
    if not releases:
        raise TargetError(
            f"no engine ({', '.join(engines)}) is installed in {environment.prefix}: "
            "name a wheel, a directory or a requirement, or use --python"
        )
    return releases


def open_release(
    target: str, engines: Collection[str], version: str | None = None, option: str = "--release"
) -> Release:
    """Open a target that holds one of `engines`.

    `version` overrides what the sources state. `option` is the command-line option that sets it,
    which an error names if the version is unknown.
    """
    path = Path(target)
    if target and path.is_dir():
        return _from_directory(path.resolve(), engines, version, option)
    wheel = _wheel(target, engines)
    engine = next((name for name in engines if name in wheel.sources), None)
    if engine is None:
        raise TargetError(f"{target} holds {wheel.name}, not an engine ({', '.join(engines)})")
    found = {name: file for name, file in wheel.sources.items() if within(name, engine)}
    return _release(engine, version or wheel.version, target, found)


def open_plugin(target: str) -> Sources:
    """Open a target that holds a plugin, and return all of its modules."""
    path = Path(target)
    if not (target and path.is_dir()):
        found = _wheel(target, None).sources
    elif (path / "__init__.py").is_file():
        # A checkout may have a name such as `my-plugin`, which is no valid package name.
        found = files.from_package(path.resolve(), re.sub(r"\W", "_", path.resolve().name))
    else:
        found = files.from_directory(path / "src" if any(path.glob("src/*/__init__.py")) else path)
    if not found:
        raise TargetError(f"{target} has no Python modules")
    return found


def _wheel(target: str, engines: Collection[str] | None) -> wheels.Wheel:
    """Open a wheel's path or fetch a requirement, which must name one of `engines` if given."""
    if Path(target).is_file():
        return wheels.open_wheel(Path(target))
    if Path(target).exists() and target:
        raise TargetError(f"{target} is neither a regular file nor a directory")
    if target.endswith((".whl", ".zip", ".tar.gz")) or ("/" in target and "@" not in target):
        raise TargetError(f"{target}: no such file or directory")
    try:
        requirement = Requirement(target)
    except InvalidRequirement:
        raise TargetError(f"{target!r} is not a wheel, a directory or a requirement") from None
    if engines and canonicalize_name(requirement.name) not in map(canonicalize_name, engines):
        example = f"{next(iter(engines))}=={target if target[0].isdigit() else 'VERSION'}"
        raise TargetError(f"{target!r} is neither a path nor an engine; try {example}")
    return wheels.fetch(requirement)


def _from_directory(
    root: Path, engines: Collection[str], version: str | None, option: str
) -> Release:
    for engine in engines:
        places = [root / engine, root / "src" / engine, root / "python" / engine]
        for package in [*places, root] if root.name == engine else places:
            if (package / "__init__.py").is_file():
                found = files.from_package(package, engine)
                version = version or _version_beside(package)
                version = version or _stated_version(engine, found)
                return _release(engine, version, str(package), found, option)
    wanted = " or ".join(f"{engine}/__init__.py" for engine in engines)
    raise TargetError(f"{root} holds no engine: there is no {wanted}")


def _version_beside(package: Path) -> str | None:
    """Read the version from a .dist-info or .egg-info directory next to the package."""
    for pattern in ("-*.dist-info/METADATA", ".egg-info/PKG-INFO", "-*.egg-info/PKG-INFO"):
        for path in package.parent.glob(package.name + pattern):
            file = files.SourceFile(str(path), functools.partial(files.read_file, path))
            if version := wheels.headers(file)["Version"]:
                return str(version)
    return None


def _stated_version(engine: str, found: Sources) -> str | None:
    """Read the version from an assignment to `__version__` in the engine's source."""
    for module in (f"{engine}._version", f"{engine}.version", engine):
        if module in found and (stated := _VERSION.search(found[module].text)):
            return stated[1]
    return None


def _release(
    engine: str, version: str | None, origin: str, found: Sources, option: str = "--release"
) -> Release:
    if version is None:
        raise TargetError(f"{origin} does not say which release it is: name it with {option}")
    try:
        return Release(engine, Version(version), origin, found)
    except ValueError:
        raise TargetError(f"{origin}: {version!r} is not a version") from None
