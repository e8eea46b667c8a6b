"""A full store of 500 GiB in miniature, and servers that save 10,000 tokens a second to it.

Only the bytes are scaled: every chunk's file has 8 KiB, and the capacity and the files of format 1
shrink by the same factor. The numbers of files, writers and saves a second are production's, and
each file operation takes 1 ms longer.
"""

from __future__ import annotations

import contextlib
import os
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.network.operations import OPERATIONS
from ucm_adapt.sizes import GIB, MIB
from ucm_adapt.store import Chunk, ChunkPartition, Faults, Memory, Outcome, Store, StoreConfig
from ucm_adapt.store.names import FORMAT_1, FORMAT_2
from ucm_adapt.tools.bench.workload import BenchError

FILE_BYTES = 8192
# A save that takes longer counts as lost. The default deadline of 30 s would outlast the run.
DEADLINE_S = 1.0

_CHUNK_BLOCKS = 16
_CHUNKS_PER_S = 10_000 / 256
_BLOCK_BYTES = 256  # With its header, a chunk of these fills `FILE_BYTES`.
_NAMESPACE = bytes(16)
_ORIGINALS = 256


class Model(NamedTuple):
    name: str
    ranks: int
    chunk_bytes: int  # The real size of one rank's chunk.

    @property
    def files(self) -> int:
        """The files of format 2 that fill 500 GiB."""
        return 500 * GIB // self.chunk_bytes


LLAMA_8B = Model("an 8B model", 1, 32 * MIB)
LLAMA_70B = Model("a 70B at TP 8", 8, 10 * MIB)


class Run(NamedTuple):
    saved_percent: float
    peak_bytes: int
    # The file operations of all the processes for each file saved, in the run's second half.
    operations_per_file: float


def fill(root: Path, model: Model, format_1: bool, linked: bool = True) -> Callable[[], int]:
    """Fills `root` to the capacity. Returns a function that gives the bytes that remain of that.

    With `linked`, the files are hard links to a few sparse files of different ages. Those files'
    counts of links then say at any moment what remains, without a scan and without asking the
    store. Otherwise the files take real space, and the function always gives 0.
    """
    per_chunk = _CHUNK_BLOCKS if format_1 else 1
    size, suffix = FILE_BYTES // per_chunk, "" if format_1 else f".{bytes(8).hex()}"
    namespace = root / (FORMAT_1 if format_1 else FORMAT_2).top / _NAMESPACE.hex()
    for fan in range(16**3):
        (namespace / f"{fan:03x}").mkdir(parents=True)
    originals = [root / f"original-{age}" for age in range(_ORIGINALS if linked else 0)]
    for age, original in enumerate(originals):
        original.touch()
        os.truncate(original, size)
        os.utime(original, (time.time() - 60 - age,) * 2)
    for number in range(model.files * per_chunk // model.ranks):
        name = random.randbytes(32).hex()
        for rank in range(model.ranks):
            path = f"{namespace}/{name[:3]}/{name}.0.{rank}{suffix}"
            if linked:
                os.link(originals[number % _ORIGINALS], path)
            else:
                Path(path).write_bytes(bytes(size))
    return lambda: size * sum(original.stat().st_nlink - 1 for original in originals)


def serve(
    root: Path,
    model: Model,
    servers: int,
    capacity_bytes: int,
    seconds: float,
    remaining: Callable[[], int],
) -> Run:
    """Opens a store for each rank, and at once saves new chunks, on the servers in turn."""
    faults = Faults()
    for operation in OPERATIONS:
        faults.inject(operation, delay_ms=1)
    config = StoreConfig(
        [str(root)],
        store_pipeline="Posix",
        posix_capacity_gb=capacity_bytes / GIB,
        io_direct=False,
        io_buffer_mb=1,
    )
    kv = bytearray(_BLOCK_BYTES)
    memory = Memory.from_buffer(kv, [_BLOCK_BYTES], chunk_blocks=_CHUNK_BLOCKS)
    with contextlib.ExitStack() as stack:
        stores = [
            stack.enter_context(Store(config, faults=faults)) for _ in range(servers * model.ranks)
        ]

        def saved_files() -> int:
            return sum(store.stats()["posix"].dumped_blocks for store in stores) // _CHUNK_BLOCKS

        def progress() -> tuple[int, int]:
            return sum(map(faults.calls, OPERATIONS)), saved_files()

        chunks, started = max(int(seconds * _CHUNKS_PER_S), 2), time.monotonic()
        tasks, peak_bytes = [], 0
        for number in range(chunks):
            time.sleep(max(started + number / _CHUNKS_PER_S - time.monotonic(), 0))
            chunk = Chunk(random.randbytes(32), 0, _CHUNK_BLOCKS)
            for rank in range(model.ranks):
                store = stores[number % servers * model.ranks + rank]
                partition, slots = ChunkPartition(_NAMESPACE, 0, rank), [0] * _CHUNK_BLOCKS
                tasks.append(store.dump(partition, [chunk], memory, slots, timeout=DEADLINE_S))
            if number % 4 == 0:  # What remains is read first, so that the sum errs upwards.
                peak_bytes = max(peak_bytes, remaining() + saved_files() * FILE_BYTES)
            if number == chunks // 2 - 1:
                halfway = progress()
        if (late := time.monotonic() - started - seconds) > DEADLINE_S:
            raise BenchError(
                f"this machine is too busy to offer the saves: it was {late:.1f} s late"
            )
        for task in tasks:
            task.wait()
        operations, files = (end - half for end, half in zip(progress(), halfway, strict=True))
    _check_size(root, chunk)
    saved = sum(task.count(Outcome.OK) for task in tasks) / (len(tasks) * _CHUNK_BLOCKS)
    return Run(100 * saved, peak_bytes, operations / max(files, 1))


def _check_size(root: Path, chunk: Chunk) -> None:
    name = chunk.hash.hex()
    for path in (root / FORMAT_2.top / _NAMESPACE.hex() / name[:3]).glob(f"{name}.*"):
        if (size := path.stat().st_size) != FILE_BYTES:
            raise BenchError(f"a chunk's file has {size} bytes, but the scale assumes {FILE_BYTES}")
