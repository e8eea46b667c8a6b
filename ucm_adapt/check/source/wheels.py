"""Opens wheels, and downloads them with pip into a cache that keeps only their sources."""

from __future__ import annotations

import email.message
import email.parser
import functools
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, canonicalize_version

from ucm_adapt.check.errors import TargetError
from ucm_adapt.check.source import files
from ucm_adapt.check.source.files import Sources

CACHE_VARIABLE = "UCM_SOURCE_CACHE"

_METADATA = re.compile(r"[^/]+\.dist-info/METADATA")
# The sources are never run, so a wheel for another Python or platform serves as well.
_OTHER_PYTHONS = ("3.12", "3.13", "3.14", "3.11", "3.10")
_LINUX = [f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 43)]


@dataclass(frozen=True)
class Wheel:
    """A distribution's name, version and modules."""

    name: str
    version: str
    sources: Sources


def open_wheel(path: Path) -> Wheel:
    try:
        archive = zipfile.ZipFile(path)
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise TargetError(f"{path} is not a wheel: {error}") from error
    member = next(filter(_METADATA.fullmatch, archive.namelist()), None)
    if member is None:
        raise TargetError(f"{path} is not a wheel: it has no .dist-info/METADATA")
    read = functools.partial(files.read_member, archive, archive.getinfo(member))
    fields = headers(files.SourceFile(f"{member} in {path}", read))
    if not fields["Name"] or not fields["Version"]:
        raise TargetError(f"{path} is not a wheel: its METADATA lacks a name or a version")
    return Wheel(str(fields["Name"]), str(fields["Version"]), files.from_wheel(archive))


def headers(metadata: files.SourceFile) -> email.message.Message:
    """Parse a METADATA or PKG-INFO file."""
    return email.parser.BytesHeaderParser().parsebytes(metadata.data)


def fetch(requirement: Requirement) -> Wheel:
    """Return the wheel that pip picks. An exact version that is in the cache needs no network."""
    if requirement.url:
        raise TargetError(f"{requirement}: download the wheel and name its path, not a URL")
    pins = [s.version for s in requirement.specifier if s.operator == "==" and "*" not in s.version]
    if len(pins) == len(requirement.specifier) == 1 and (
        cached := _cached(requirement.name, pins[0])
    ):
        return open_wheel(cached)
    try:
        with tempfile.TemporaryDirectory(prefix="ucm-adapt-") as directory:
            wheel = open_wheel(_download(requirement, Path(directory)))
            cached = _cache_entry(requirement.name, wheel.version)
            _write_cache_entry(wheel, cached)
    except OSError as error:
        raise TargetError(
            f"cannot keep the sources of {requirement}: {error}; {CACHE_VARIABLE} moves the cache"
        ) from error
    return open_wheel(cached)


def cache_directory() -> Path:
    if chosen := os.environ.get(CACHE_VARIABLE):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ucm-adapt", "sources")


def _cache_entry(name: str, version: str) -> Path:
    stem = f"{canonicalize_name(name)}-{canonicalize_version(version, strip_trailing_zero=False)}"
    return cache_directory() / (re.sub(r"[^\w.+!-]", "_", stem) + ".zip")


def _cached(name: str, version: str) -> Path | None:
    """Find a version in the cache, however it is spelled: 1.2 is the same as 1.2.0."""
    prefix = f"{canonicalize_name(name)}-"
    for entry in cache_directory().glob(f"{prefix}*.zip"):
        if canonicalize_version(entry.stem.removeprefix(prefix)) == canonicalize_version(version):
            return entry
    return None


def _pip_command() -> list[str]:
    """Return the command that runs pip, which this environment may not have.

    vLLM and SGLang recommend installing with uv, whose environments have no pip. A pip on PATH is
    tried next, and then the one that Python bundles for `ensurepip`. Both are needed, because
    Debian's Python comes without `ensurepip`, and a Python installed by uv puts no pip on PATH.
    """
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if program := shutil.which("pip") or shutil.which("pip3"):
        return [program]
    ensurepip = importlib.util.find_spec("ensurepip")
    for directory in (ensurepip and ensurepip.submodule_search_locations) or ():
        for wheel in Path(directory).glob("_bundled/pip-*.whl"):
            return [sys.executable, str(wheel / "pip")]
    raise TargetError(
        "fetching a requirement needs pip, and there is none: run "
        f"`uv pip install --python {shlex.quote(sys.executable)} pip`, or name a downloaded wheel"
    )


def _download(requirement: Requirement, directory: Path) -> Path:
    """Download the wheel for this interpreter, or else one for another Python on Linux."""
    # A source distribution is never accepted, because pip would run its build script.
    pip = [*_pip_command(), "download", "--no-deps", "--only-binary=:all:"]
    pip += ["--quiet", "--no-input", f"--dest={directory}", "--ignore-requires-python"]
    wanted = f"{requirement.name}{requirement.specifier}"
    errors = []
    for tags in [[], *([f"--python-version={python}", *_LINUX] for python in _OTHER_PYTHONS)]:
        result = subprocess.run([*pip, *tags, wanted], capture_output=True, text=True)
        if result.returncode == 0 and (wheel := next(directory.glob("*.whl"), None)):
            return wheel
        errors.append(result.stderr)
        if "No matching distribution" not in result.stderr or "Retrying" in result.stderr:
            break
    cause = " ".join(errors[0].strip().splitlines()[-3:])
    raise TargetError(f"pip could not fetch a wheel of {wanted}: {cause}")


def _write_cache_entry(wheel: Wheel, entry: Path) -> None:
    """Write a wheel that has only the sources, with an empty file for each compiled module."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as directory:
        partial = Path(directory, entry.name)
        with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(
                "sources.dist-info/METADATA", f"Name: {wheel.name}\nVersion: {wheel.version}\n"
            )
            for file in wheel.sources.values():
                archive.writestr(file.path, file.data)
        partial.replace(entry)
