"""Walks a store's directories, and finds the files that have the store's own names.

The layout is `ROOT/FORMAT/NAMESPACE/FAN_OUT/FILE`, as docs/format.md describes. A file is a chunk
in format 2, and a block in format 1. Servers may be running, so any file can appear, change or
vanish at any moment.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

from ucm_adapt.errors import UcmError
from ucm_adapt.store import names
from ucm_adapt.store.manifests import Manifest
from ucm_adapt.tools.output.progress import Progress

# A network mount answers many concurrent calls in about the time that it takes to answer one.
_THREADS = 16

_Result = TypeVar("_Result")


class File(NamedTuple):
    """A regular file. `used_ns` is its modification time, which the store sets at each use."""

    path: Path
    size: int
    used_ns: int


@dataclass(frozen=True)
class StoredNamespace:
    """A namespace on disk, with its directory in each root that has one."""

    id: str
    directories: list[Path] = field(compare=False)
    format: names.Format = names.FORMAT_1

    def manifest(self) -> Manifest:
        """Reads the manifest from any root, or raises ValueError with the reason why not."""
        for directory in self.directories[1:]:
            with contextlib.suppress(ValueError):
                return Manifest.read(directory)
        return Manifest.read(self.directories[0])


class Tree:
    """The namespaces and files below one store's roots.

    A file that cannot be read or removed does not stop an action. It is skipped, and described in
    `errors`. With `dry_run`, nothing is removed. Only the namespaces of `formats` are seen.
    """

    def __init__(
        self,
        roots: Sequence[Path],
        progress: Progress,
        dry_run: bool = False,
        formats: Sequence[names.Format] = names.FORMATS,
    ) -> None:
        self.dry_run = dry_run
        self._failures: dict[Path, str] = {}
        self._progress = progress
        found: dict[tuple[str, names.Format], list[Path]] = {}
        # Two roots may be the same directory by different paths, and it must be counted once.
        tops = {top.resolve(): (top, each) for root in roots for top, each in _tops_of(root)}
        for top, stored_as in tops.values():
            for directory in (
                self._directories(top, names.NAMESPACE) if stored_as in formats else ()
            ):
                found.setdefault((directory.name, stored_as), []).append(directory)
        self.namespaces = [
            StoredNamespace(name, directories, stored_as)
            for (name, stored_as), directories in sorted(found.items())
        ]
        self._formats = {path: each.format for each in self.namespaces for path in each.directories}

    @property
    def errors(self) -> list[str]:
        return sorted(self._failures.values())

    def failed_within(self, namespace: StoredNamespace) -> bool:
        """Returns whether an operation has failed on any path within the namespace."""
        return any(namespace.id in path.parts for path in self._failures)

    def select(self, prefixes: Sequence[str]) -> list[StoredNamespace]:
        """Returns the one namespace that each id prefix names, or all if there is no prefix."""
        chosen = {}
        for prefix in prefixes:
            matches = [s for s in self.namespaces if prefix and s.id.startswith(prefix.lower())]
            if len(matches) != 1:
                found = f"{len(matches)} namespaces start" if matches else "no namespace starts"
                raise UcmError(f'{found} with "{prefix}"; `ucm-adapt store ls` lists their ids')
            chosen[matches[0].id] = matches[0]
        return list(chosen.values()) or self.namespaces

    def visit(
        self, namespaces: Sequence[StoredNamespace], label: str, work: Callable[[Path], _Result]
    ) -> Iterator[tuple[StoredNamespace, _Result]]:
        """Calls `work` on each fan-out directory, on several threads, and yields the results."""
        fan_outs = []
        for namespace in namespaces:
            for directory in namespace.directories:
                with self.attempt("list", directory):
                    fan_outs += [
                        (namespace, fan_out) for fan_out in self._directories(directory, names.FAN)
                    ]
        pool = ThreadPoolExecutor(_THREADS)
        try:
            for done, result in enumerate(pool.map(work, [fan_out for _, fan_out in fan_outs])):
                self._progress((done + 1) / len(fan_outs), label)
                yield fan_outs[done][0], result
        finally:
            pool.shutdown(cancel_futures=True)

    def format_of(self, fan_out: Path) -> names.Format:
        return self._formats[fan_out.parent]

    def blocks(self, fan_out: Path) -> list[File]:
        """Lists the files of chunks or blocks that belong in a fan-out directory."""
        pattern = self.format_of(fan_out).file_name

        def belongs(name: str) -> bool:
            return name.startswith(fan_out.name) and bool(pattern.fullmatch(name))

        return self.files(fan_out, belongs)

    def abandoned(self, directory: Path, now_ns: int) -> list[File]:
        """Lists the temporary files that are so old that their writer must have been killed."""
        files = self.files(directory, names.TEMPORARY.fullmatch)
        return [file for file in files if now_ns - file.used_ns > names.ABANDONED_AFTER_NS]

    def files(self, directory: Path, is_ours: Callable[[str], object]) -> list[File]:
        """Lists the regular files whose names `is_ours` accepts. Links are not followed."""
        files = []
        with self.attempt("list", directory):
            for entry in names.entries(directory):
                if not is_ours(entry.name):
                    continue
                path = Path(entry.path)
                with self.attempt("examine", path):
                    status = path.lstat()
                    if stat.S_ISREG(status.st_mode):
                        files.append(File(path, status.st_size, status.st_mtime_ns))
        return files

    def remove(self, file: File) -> bool:
        """Removes a file, and returns whether that succeeded. A dry run always succeeds."""
        with self.attempt("remove", file.path):
            if not self.dry_run:
                file.path.unlink()
            return True
        return False

    @contextlib.contextmanager
    def attempt(self, action: str, path: Path) -> Iterator[None]:
        """Records an `OSError` in `errors` and goes on. A file that has vanished is no error."""
        try:
            yield
        except OSError as error:
            if not names.is_gone(error):
                self._failures.setdefault(path, f"cannot {action} {path}: {error.strerror}")

    def _directories(self, parent: Path, name: re.Pattern[str]) -> list[Path]:
        """Lists the subdirectories whose names match, and reports each such link as an error.

        A server would follow the link, so the user must hear that blocks may lie behind it.
        """
        for entry in names.entries(parent):
            if name.fullmatch(entry.name) and entry.is_symlink():
                self._failures[Path(entry.path)] = f"{entry.path} is a link, and was not followed"
        return names.directories(parent, name)


def _tops_of(root: Path) -> list[tuple[Path, names.Format]]:
    """Returns each format's directory in a root. The user may also name one of them directly."""
    try:
        is_directory = stat.S_ISDIR(os.stat(root).st_mode)
    except OSError as error:
        raise UcmError(f'cannot use "{root}": {error.strerror}') from None
    if not is_directory:
        raise UcmError(f'"{root}" is not a directory')
    resolved = root.resolve()
    tops = [(root / each.top, each) for each in names.FORMATS]
    for each in names.FORMATS:
        if each.top in resolved.parts[-3:-1]:
            raise UcmError(f'"{root}" is inside a store; give the directory that holds {each.top}')
        if resolved.name == each.top and not any(top.exists() for top, _ in tops):
            return [(root, each)]
    return tops
