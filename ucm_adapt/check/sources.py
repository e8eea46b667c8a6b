"""The Python modules of a directory or a wheel, by name. Nothing here is imported or unpacked."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ucm_adapt.check.errors import SourceError, TargetError

_MODULE_FILE = re.compile(r"((?:\w+/)*\w+)\.(?:(py)|(?:[\w-]+\.)?(?:so|pyd))")
_INSTALL_DIRECTORY = re.compile(r"^[^/]+\.data/(?:purelib|platlib)/")
_LARGEST_SOURCE = 64 << 20


@dataclass(eq=False)
class SourceFile:
    path: str  # as reports show it
    read: Callable[[], bytes] | None  # None for a compiled module

    @property
    def is_package(self) -> bool:
        return self.path.rpartition("/")[2].startswith("__init__.")

    @functools.cached_property
    def data(self) -> bytes:
        try:
            return self.read() if self.read else b""
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise TargetError(f"cannot read {self.path}: {error}") from error

    @functools.cached_property
    def text(self) -> str:
        try:
            return importlib.util.decode_source(self.data)
        except (SyntaxError, UnicodeError) as error:
            raise SourceError(f"{self.path}: cannot decode it: {error}") from error


Sources = dict[str, SourceFile]


def from_package(location: Path, name: str) -> Sources:
    """The package or single module at `location`, as it is imported under `name`."""
    inside = name.replace(".", "/")
    if location.is_file():
        suffix = "".join(location.suffixes)
        return _index([(inside + suffix, location.name, location.read_bytes)])
    files = _files(location)
    return _index((f"{inside}/{f}", f"{location.name}/{f}", _reader(location, f)) for f in files)


def from_directory(root: Path) -> Sources:
    """Everything that would be importable with `root` on the path."""
    return _index((relative, relative, _reader(root, relative)) for relative in _files(root))


def from_wheel(wheel: zipfile.ZipFile) -> Sources:
    """The wheel's modules. A member whose name is no module's, such as `../x.py`, is left out."""

    def read(member: zipfile.ZipInfo) -> bytes:
        if member.file_size > _LARGEST_SOURCE:
            raise OSError(f"{member.file_size} bytes is too large for a source file")
        return wheel.read(member)

    members = {_INSTALL_DIRECTORY.sub("", m.filename): m for m in wheel.infolist()}
    return _index((path, path, functools.partial(read, m)) for path, m in members.items())


def within(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


def _reader(root: Path, relative: str) -> Callable[[], bytes]:
    return lambda: (root / relative).read_bytes()


def _files(root: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise TargetError(f"cannot read {error.filename}: {error.strerror}") from error

    visited = set()
    for directory, children, names in os.walk(root, onerror=refuse, followlinks=True):
        real = os.path.realpath(directory)
        if real in visited or "pyvenv.cfg" in names:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(c for c in children if c.isidentifier() and c != "__pycache__")
        prefix = os.path.relpath(directory, root)
        yield from (f"{prefix}/{name}".removeprefix("./") for name in sorted(names))


def _index(files: Iterable[tuple[str, str, Callable[[], bytes]]]) -> Sources:
    sources: Sources = {}
    for importable, shown, read in files:
        if found := _MODULE_FILE.fullmatch(importable):
            name = found[1].removesuffix("/__init__").replace("/", ".")
            file = SourceFile(shown, read if found[2] else None)
            # As on import, a package hides a module, and a compiled module hides its source.
            if name not in sources or _precedence(file) > _precedence(sources[name]):
                sources[name] = file
    for name in list(sources):
        while (name := name.rpartition(".")[0]) and name not in sources:
            sources[name] = SourceFile(f"{name.replace('.', '/')}/__init__.py", bytes)
    return sources


def _precedence(file: SourceFile) -> tuple[bool, bool]:
    return file.is_package, file.read is None
