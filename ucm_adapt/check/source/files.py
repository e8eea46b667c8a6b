"""Lists the Python modules of a directory or a wheel by name, without importing or unpacking."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ucm_adapt.check import limits
from ucm_adapt.check.errors import SourceError, TargetError

_MODULE_FILE = re.compile(r"((?:\w+/){0,100}\w+)\.(?:(py)|(?:[\w-]+\.)?(?:so|pyd))")
_INSTALL_DIRECTORY = re.compile(r"^[^/]+\.data/(?:purelib|platlib)/")


@dataclass(eq=False)
class SourceFile:
    """The file of one module, which is read when it is first needed."""

    path: str  # Reports show this path.
    read: Callable[[], bytes] | None  # This is None for a compiled module.

    @property
    def is_package(self) -> bool:
        return self.path.rpartition("/")[2].startswith("__init__.")

    @functools.cached_property
    def data(self) -> bytes:
        try:
            return self.read() if self.read else b""
        except (
            OSError,
            EOFError,
            RuntimeError,
            ValueError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise TargetError(f"cannot read {self.path}: {error}") from error

    @functools.cached_property
    def text(self) -> str:
        if len(self.data) > limits.FILE_BYTES:
            raise SourceError(f"{self.path}: it has over {limits.FILE_BYTES >> 20} MiB, the limit")
        try:
            return importlib.util.decode_source(self.data)
        except (SyntaxError, LookupError, ValueError) as error:
            raise SourceError(f"{self.path}: cannot decode it: {error}") from error


Sources = dict[str, SourceFile]


def from_package(location: Path, name: str) -> Sources:
    """Return the modules of the package or single file at `location`, imported as `name`."""
    inside = name.replace(".", "/")
    if location.is_file():
        suffix = "".join(location.suffixes)
        return _index([(inside + suffix, location.name, functools.partial(read_file, location))])
    files = _files(location)
    return _index((f"{inside}/{f}", f"{location.name}/{f}", _reader(location, f)) for f in files)


def from_directory(root: Path) -> Sources:
    """Return every module that would be importable with `root` on `sys.path`."""
    return _index((relative, relative, _reader(root, relative)) for relative in _files(root))


def from_wheel(wheel: zipfile.ZipFile) -> Sources:
    """Return a wheel's modules, skipping any member with an invalid path such as `../x.py`."""
    members = {_INSTALL_DIRECTORY.sub("", m.filename): m for m in wheel.infolist()}
    sizes = (m.file_size for path, m in members.items() if path.endswith(".py"))
    _enforce_total_limits(
        wheel.filename, len(members), sum(min(s, limits.FILE_BYTES) for s in sizes)
    )
    return _index((p, p, functools.partial(read_member, wheel, m)) for p, m in members.items())


def read_file(path: Path) -> bytes:
    """Read a file up to one byte past the size limit, which shows whether it is too large."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError("it is not a regular file")
    with path.open("rb") as file:
        return file.read(limits.FILE_BYTES + 1)


def read_member(wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """Read a wheel's member up to one byte past the size limit.

    Other compression methods are refused, because zipfile would not stop them at the limit.
    """
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise OSError("it is neither stored nor deflated, as a wheel's files are")
    with wheel.open(member) as file:
        return file.read(limits.FILE_BYTES + 1)


def within(module: str, package: str) -> bool:
    """Return whether `module` is `package` itself or lies inside it."""
    return module == package or module.startswith(f"{package}.")


def _reader(root: Path, relative: str) -> Callable[[], bytes]:
    return lambda: read_file(root / relative)


def _files(root: Path) -> Iterator[str]:
    """Yield the relative path of each file, skipping virtual environments and symlink loops."""

    def raise_error(error: OSError) -> None:
        raise TargetError(f"cannot read {error.filename}: {error.strerror}") from error

    visited, count, size = set(), 0, 0
    for directory, children, names in os.walk(root, onerror=raise_error, followlinks=True):
        real = os.path.realpath(directory)
        if real in visited or "pyvenv.cfg" in names:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(c for c in children if c.isidentifier() and c != "__pycache__")
        prefix = os.path.relpath(directory, root)
        paths = (os.path.join(directory, name) for name in names if name.endswith(".py"))
        count += len(names) + len(children)
        size += sum(min(os.path.getsize(p), limits.FILE_BYTES) for p in paths if os.path.isfile(p))
        _enforce_total_limits(root, count, size)
        yield from (f"{prefix}/{name}".removeprefix("./") for name in sorted(names))


def _enforce_total_limits(where: object, files: int, size: int) -> None:
    if files > limits.MAX_FILES:
        raise TargetError(f"{where} has over {limits.MAX_FILES:,} files, the limit")
    if size > limits.MAX_BYTES:
        raise TargetError(f"{where} has over {limits.MAX_BYTES >> 20} MiB of Python, the limit")


def _index(files: Iterable[tuple[str, str, Callable[[], bytes]]]) -> Sources:
    """Name each module, given its importable path, its displayed path and its reader.

    A directory without `__init__.py` becomes an empty package, as a namespace package does.
    """
    sources: Sources = {}
    for importable, shown, read in files:
        if found := _MODULE_FILE.fullmatch(importable):
            name = found[1].removesuffix("/__init__").replace("/", ".")
            file = SourceFile(shown, read if found[2] else None)
            # As in Python's import system, a package hides a module of the same name, and a
            # compiled module hides its source.
            if name not in sources or _precedence(file) > _precedence(sources[name]):
                sources[name] = file
    for name in list(sources):
        while (name := name.rpartition(".")[0]) and name not in sources:
            sources[name] = SourceFile(f"{name.replace('.', '/')}/__init__.py", bytes)
    return sources


def _precedence(file: SourceFile) -> tuple[bool, bool]:
    return file.is_package, file.read is None
