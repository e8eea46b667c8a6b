"""The Python modules of a directory or a wheel, by name. Nothing here is imported or unpacked."""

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
    path: str  # as reports show it
    read: Callable[[], bytes] | None  # None for a compiled module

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
    """The package or single module at `location`, as it is imported under `name`."""
    inside = name.replace(".", "/")
    if location.is_file():
        suffix = "".join(location.suffixes)
        return _index([(inside + suffix, location.name, functools.partial(read_file, location))])
    files = _files(location)
    return _index((f"{inside}/{f}", f"{location.name}/{f}", _reader(location, f)) for f in files)


def from_directory(root: Path) -> Sources:
    """Everything that would be importable with `root` on the path."""
    return _index((relative, relative, _reader(root, relative)) for relative in _files(root))


def from_wheel(wheel: zipfile.ZipFile) -> Sources:
    """The wheel's modules. A member whose name is no module's, such as `../x.py`, is left out."""
    members = {_INSTALL_DIRECTORY.sub("", m.filename): m for m in wheel.infolist()}
    sizes = (m.file_size for path, m in members.items() if path.endswith(".py"))
    _refuse_too_much(wheel.filename, len(members), sum(min(s, limits.FILE_BYTES) for s in sizes))
    return _index((p, p, functools.partial(read_member, wheel, m)) for p, m in members.items())


def read_file(path: Path) -> bytes:
    """Stops one byte past the limit, which is enough to show that the file is too large."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError("it is not a regular file")
    with path.open("rb") as file:
        return file.read(limits.FILE_BYTES + 1)


def read_member(wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    """As `read_file`. With any other compression, zipfile would not stop at the limit."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise OSError("it is neither stored nor deflated, as a wheel's files are")
    with wheel.open(member) as file:
        return file.read(limits.FILE_BYTES + 1)


def within(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


def _reader(root: Path, relative: str) -> Callable[[], bytes]:
    return lambda: read_file(root / relative)


def _files(root: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise TargetError(f"cannot read {error.filename}: {error.strerror}") from error

    visited, count, size = set(), 0, 0
    for directory, children, names in os.walk(root, onerror=refuse, followlinks=True):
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
        _refuse_too_much(root, count, size)
        yield from (f"{prefix}/{name}".removeprefix("./") for name in sorted(names))


def _refuse_too_much(where: object, files: int, size: int) -> None:
    if files > limits.MOST_FILES:
        raise TargetError(f"{where} has over {limits.MOST_FILES:,} files, the limit")
    if size > limits.MOST_BYTES:
        raise TargetError(f"{where} has over {limits.MOST_BYTES >> 20} MiB of Python, the limit")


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
