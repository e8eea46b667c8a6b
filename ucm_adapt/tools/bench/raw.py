"""The baseline that the store is compared with: plain reads and writes of the same bytes."""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ucm_adapt.tools.bench.workload import Pages, Workload


class RawFiles:
    """One plain file for each chunk, without the store's header, checksum, rename or copy."""

    def __init__(self, directory: Path, workload: Workload, threads: int, direct: bool) -> None:
        directory.mkdir()
        self._paths = {str(directory / str(n)): blocks for n, blocks in enumerate(workload.chunks)}
        self._block_size = workload.block_size
        self._threads = threads
        self._direct = os.O_DIRECT if direct else 0

    def write(self, source: Pages) -> None:
        self._transfer(source, os.O_WRONLY | os.O_CREAT | os.O_EXCL | self._direct, os.writev)

    def read(self, target: Pages) -> None:
        self._transfer(target, os.O_RDONLY | self._direct, os.readv)

    def read_through_page_cache(self, target: Pages) -> None:
        self._transfer(target, os.O_RDONLY, os.readv)

    def stat(self) -> None:
        for path in self._paths:
            os.stat(path)

    def _transfer(
        self, pages: Pages, flags: int, syscall: Callable[[int, list[memoryview]], int]
    ) -> None:
        """Reads or writes every file. The threads take their files from one shared iterator."""
        files, size = iter(self._paths.items()), self._block_size
        stopped = False

        def work() -> None:
            for path, blocks in files:
                if stopped:
                    return
                remaining = memoryview(pages.buffer)[blocks.start * size : blocks.stop * size]
                descriptor = os.open(path, flags, 0o600)
                try:
                    while remaining and (count := syscall(descriptor, [remaining])):
                        remaining = remaining[count:]
                finally:
                    os.close(descriptor)

        with ThreadPoolExecutor(self._threads) as pool:
            try:
                for worker in [pool.submit(work) for _ in range(self._threads)]:
                    worker.result()
            finally:
                # After an error or Ctrl-C, the other threads end at their next file.
                stopped = True


def supports_direct_io(directory: Path) -> bool:
    """Tries a direct write, since some mounts accept `O_DIRECT` at `open` and refuse it later."""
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
    """Evicts the files below `directory`. Unlike `drop_caches`, this needs no privilege.

    The pages of all other files stay in the page cache.
    """
    for parent, _, names in os.walk(directory):
        for name in names:
            with open(os.path.join(parent, name), "rb") as file:
                # The kernel does not drop dirty pages, so they are written out first.
                os.fdatasync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
