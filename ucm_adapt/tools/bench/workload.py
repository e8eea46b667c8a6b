"""The blocks that a benchmark moves, laid out in memory as an engine lays out its KV cache."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from ucm_adapt.errors import UcmError
from ucm_adapt.sizes import GIB
from ucm_adapt.store import Fragment, Memory, Outcome, Task

_PIECE_BYTES = 1 << 20
# The default chunk is a server's with blocks of 16 tokens. A small workload gets smaller chunks, so
# that it still has files for several threads.
_USUAL_CHUNK_BLOCKS, _MIN_CHUNKS = 16, 8


class BenchError(UcmError):
    """A benchmark cannot run, or its results would be meaningless."""


@dataclass(frozen=True)
class Workload:
    """`blocks` blocks of `block_size` bytes, each in `fragments` equal pieces, one for a layer.

    A chunk has `chunk_blocks` of them, and the last chunk may have fewer.
    """

    block_size: int
    fragments: int
    blocks: int
    chunk_blocks: int = 1

    @classmethod
    def within(cls, total_size: int, block_size: int, fragments: int) -> Workload:
        """Returns the workload with as many whole blocks as fit in `total_size` bytes."""
        if block_size % fragments:
            raise BenchError(
                f"a block of {block_size} bytes does not divide into {fragments} equal fragments"
            )
        if total_size < block_size:
            raise BenchError(f"a total of {total_size} bytes holds no block of {block_size}")
        return cls(block_size, fragments, total_size // block_size)

    def in_chunks(self, chunk_blocks: int | None = None) -> Workload:
        """Returns the workload with chunks of that many blocks, or of the default size."""
        if chunk_blocks is None:
            chunk_blocks = max(min(_USUAL_CHUNK_BLOCKS, self.blocks // _MIN_CHUNKS), 1)
        elif chunk_blocks > self.blocks:
            raise BenchError(
                f"{self.blocks} blocks fill no chunk of {chunk_blocks}; raise --total-size"
            )
        return replace(self, chunk_blocks=chunk_blocks)

    @property
    def chunks(self) -> list[range]:
        """The blocks of each chunk."""
        blocks = range(self.blocks)
        return [blocks[first : first + self.chunk_blocks] for first in blocks[:: self.chunk_blocks]]

    @property
    def size(self) -> int:
        return self.block_size * self.blocks

    @property
    def block_label(self) -> str:
        kib = self.block_size / 1024
        return f"{kib:g} KiB" if kib < 1024 else f"{kib / 1024:g} MiB"

    @property
    def cache_gb(self) -> float:
        """The capacity at which a memory tier holds every block, with its header and padding."""
        padded = self.block_size + 32 * self.fragments + 2 * mmap.PAGESIZE
        return (1.25 * self.blocks + 16 * self.chunk_blocks) * padded / GIB


class Pages:
    """Page-aligned host memory that stands in for an engine's KV cache.

    The layers lie one after another, and a block has one fragment in each layer.
    """

    def __init__(self, workload: Workload) -> None:
        self.buffer = mmap.mmap(-1, workload.size, flags=mmap.MAP_PRIVATE)
        # A direct read costs more in small pages, and the store's own buffers are in huge ones. A
        # kernel without huge pages refuses the advice, and then neither side has them.
        with contextlib.suppress(OSError):
            self.buffer.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))
        self.slots = range(workload.blocks)
        size = workload.block_size // workload.fragments
        layers = range(self.address, self.address + workload.size, size * workload.blocks)
        parts = [[Fragment(layer, size, size)] for layer in layers]
        self.memory = Memory(
            parts, workload.blocks, self.buffer, chunk_blocks=workload.chunk_blocks
        )

    @classmethod
    def random(cls, workload: Workload) -> Pages:
        """Returns pages of random bytes, which no file system can compress or deduplicate."""
        pages = cls(workload)
        for start in range(0, workload.size, _PIECE_BYTES):
            pages.buffer.write(os.urandom(min(_PIECE_BYTES, workload.size - start)))
        return pages

    def time_fill(self, source: Pages, fill: Callable[[], object]) -> float:
        """Zeroes these pages, times `fill`, and checks that it made them a copy of `source`."""
        ctypes.memset(self.address, 0, len(self.buffer))
        elapsed = seconds(fill)
        for start in range(0, len(self.buffer), _PIECE_BYTES):
            if (
                self.buffer[start : start + _PIECE_BYTES]
                != source.buffer[start : start + _PIECE_BYTES]
            ):
                raise BenchError("the bytes that were read differ from those that were written")
        return elapsed


def seconds(work: Callable[[], object]) -> float:
    """Calls `work`, and returns the wall-clock time that it took."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def finish(task: Task, blocks: int) -> None:
    """Waits for a task of `blocks` blocks, and raises `BenchError` unless all succeeded."""
    task.wait()
    if (first_bad := task.prefix()) < blocks:
        cause = task.error() or f"the first is {task.outcomes()[first_bad].name.lower()}"
        raise BenchError(f"{blocks - task.count(Outcome.OK)} of {blocks} blocks failed: {cause}")
