"""Finds the files that are ours. Any of them can come, change or go at any moment."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ucm_adapt.errors import UcmError
from ucm_adapt.store import names
from ucm_adapt.store.manifests import Manifest

# A network mount answers many calls at once about as fast as one.
_THREADS = 16

Progress = Callable[[float, str], None]
_Result = TypeVar("_Result")


class File(NamedTuple):
    path: Path
    size: int
    used_ns: int


@dataclass(frozen=True)
class Space:
    """A namespace, with its directory in each root that has one."""

    id: str
    directories: list[Path]

    def manifest(self) -> Manifest:
        """Raises ValueError, with the reason, if no root has one that can be used."""
        for directory in self.directories[1:]:
            with contextlib.suppress(ValueError):
                return Manifest.read(directory)
        return Manifest.read(self.directories[0])


class Tree:
    """One store's roots. What cannot be read or removed is passed over, and noted in `errors`."""

    def __init__(self, roots: Sequence[Path], progress: Progress, dry_run: bool = False) -> None:
        self.dry_run = dry_run
        self._failures: dict[Path, str] = {}
        self._progress = progress
        found: dict[str, list[Path]] = {}
        for top in {top.resolve(): top for top in map(_top_of, roots)}.values():
            for directory in self._directories(top, names.NAMESPACE):
                found.setdefault(directory.name, []).append(directory)
        self.spaces = [Space(*each) for each in sorted(found.items())]

    @property
    def errors(self) -> list[str]:
        return sorted(self._failures.values())

    def failed_within(self, space: Space) -> bool:
        return any(space.id in path.parts for path in self._failures)

    def select(self, prefixes: Sequence[str]) -> list[Space]:
        """The namespaces whose ids start so, or all of them if none is asked for."""
        chosen = {}
        for prefix in prefixes:
            matches = [s for s in self.spaces if prefix and s.id.startswith(prefix.lower())]
            if len(matches) != 1:
                found = f"{len(matches)} namespaces start" if matches else "no namespace starts"
                raise UcmError(f'{found} with "{prefix}"; `ucm-adapt store ls` lists their ids')
            chosen[matches[0].id] = matches[0]
        return list(chosen.values()) or self.spaces

    def visit(
        self, spaces: Sequence[Space], label: str, work: Callable[[Path], _Result]
    ) -> Iterator[tuple[Space, _Result]]:
        """Gives each fan-out directory to `work`, on several threads."""
        fans = []
        for space in spaces:
            for directory in space.directories:
                with self.attempt("list", directory):
                    fans += [(space, fan) for fan in self._directories(directory, names.FAN)]
        pool = ThreadPoolExecutor(_THREADS)
        try:
            for done, result in enumerate(pool.map(work, [fan for _, fan in fans])):
                self._progress((done + 1) / len(fans), label)
                yield fans[done][0], result
        finally:
            pool.shutdown(cancel_futures=True)

    def blocks(self, fan: Path) -> list[File]:
        return self.files(fan, lambda n: n.startswith(fan.name) and names.BLOCK.fullmatch(n))

    def abandoned(self, directory: Path, now_ns: int) -> list[File]:
        """The temporary files of writers that were killed."""
        files = self.files(directory, names.TEMPORARY.fullmatch)
        return [file for file in files if now_ns - file.used_ns > names.ABANDONED_AFTER_NS]

    def files(self, directory: Path, is_ours: Callable[[str], object]) -> list[File]:
        files = []
        with self.attempt("list", directory):
            for entry in names.entries(directory):
                if is_ours(entry.name):
                    with self.attempt("examine", path := Path(entry.path)):
                        if stat.S_ISREG((found := path.lstat()).st_mode):
                            files.append(File(path, found.st_size, found.st_mtime_ns))
        return files

    def remove(self, file: File) -> bool:
        """Returns whether it went, or would have."""
        with self.attempt("remove", file.path):
            if not self.dry_run:
                file.path.unlink()
            return True
        return False

    @contextlib.contextmanager
    def attempt(self, action: str, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not names.is_gone(error):
                self._failures.setdefault(path, f"cannot {action} {path}: {error.strerror}")

    def _directories(self, parent: Path, name: re.Pattern[str]) -> list[Path]:
        """A server would follow a link here, so there can be blocks behind one."""
        for entry in names.entries(parent):
            if name.fullmatch(entry.name) and entry.is_symlink():
                self._failures[Path(entry.path)] = f"{entry.path} is a link, and was not followed"
        return names.directories(parent, name)


def _top_of(root: Path) -> Path:
    try:
        is_directory = stat.S_ISDIR(os.stat(root).st_mode)
    except OSError as error:
        raise UcmError(f'cannot use "{root}": {error.strerror}') from None
    if not is_directory:
        raise UcmError(f'"{root}" is not a directory')
    whole = root.resolve()
    if names.TOP in whole.parts[-3:-1]:
        raise UcmError(f'"{root}" is inside a store; give the directory that holds {names.TOP}')
    return root if whole.name == names.TOP and not (root / names.TOP).exists() else root / names.TOP
