"""The baseline: one plain file for each block, with no header, checksum, rename or copy."""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ucm_adapt.tools.bench.workload import Pages, Workload


class RawFiles:
    def __init__(self, directory: Path, workload: Workload, threads: int, direct: bool) -> None:
        directory.mkdir()
        self._paths = [str(directory / str(block)) for block in range(workload.blocks)]
        self._block_size = workload.block_size
        self._threads = threads
        self._direct = os.O_DIRECT if direct else 0

    def write(self, source: Pages) -> None:
        self._move(source, os.O_WRONLY | os.O_CREAT | os.O_EXCL | self._direct, os.writev)

    def read(self, target: Pages) -> None:
        self._move(target, os.O_RDONLY | self._direct, os.readv)

    def read_through_page_cache(self, target: Pages) -> None:
        self._move(target, os.O_RDONLY, os.readv)

    def stat(self) -> None:
        for path in self._paths:
            os.stat(path)

    def _move(self, pages: Pages, flags: int, call: Callable[[int, list[memoryview]], int]) -> None:
        blocks, size = iter(enumerate(self._paths)), self._block_size
        stopped = False

        def work() -> None:
            for block, path in blocks:
                if stopped:
                    return
                left = memoryview(pages.buffer)[block * size : (block + 1) * size]
                descriptor = os.open(path, flags, 0o600)
                try:
                    while left and (count := call(descriptor, [left])):
                        left = left[count:]
                finally:
                    os.close(descriptor)

        with ThreadPoolExecutor(self._threads) as pool:
            try:
                for worker in [pool.submit(work) for _ in range(self._threads)]:
                    worker.result()
            finally:
                stopped = True


def supports_direct_io(directory: Path) -> bool:
    """Some mounts refuse it when a file is opened, and others only when it is used."""
    try:
        descriptor = os.open(directory / "probe", os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600)
        try:
            os.write(descriptor, mmap.mmap(-1, mmap.PAGESIZE))
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
            return False
        raise
    return True


def drop_from_page_cache(directory: Path) -> None:
    """Needs no privilege, and leaves other files' pages alone."""
    for parent, _, names in os.walk(directory):
        for name in names:
            with open(os.path.join(parent, name), "rb") as file:
                os.fdatasync(file)  # dirty pages would stay
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
