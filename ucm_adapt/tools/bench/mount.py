"""Times the store and raw files alternately, in a private directory on the mount."""

from __future__ import annotations

import contextlib
import mmap
import os
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ucm_adapt.store import Chunk, ChunkPartition, Store, StoreConfig
from ucm_adapt.tools.bench.raw import RawFiles, drop_from_page_cache, supports_direct_io
from ucm_adapt.tools.bench.report import Report, Timing
from ucm_adapt.tools.bench.workload import BenchError, Pages, Workload, finish, seconds
from ucm_adapt.tools.output.progress import Progress

OPERATIONS = ("dump", "cold load", "warm load", "lookup")

_PARTITION = ChunkPartition(bytes(16))
# The deadlines are an hour, because a slow mount is a result to report and not a failure.
_TIMEOUT_MS = 3_600_000


def measure(
    directory: Path,
    workload: Workload,
    rounds: int,
    direct: bool,
    progress: Progress,
) -> Report:
    """Runs every operation `rounds` times, and reports the median times.

    `direct` asks for direct I/O, which is used only if the mount supports it and a block is a whole
    number of pages.
    """
    if not directory.is_dir():
        raise BenchError(f'"{directory}" is not a directory; create or mount it')
    samples: dict[str, list[tuple[float, float]]] = {operation: [] for operation in OPERATIONS}
    try:
        _require_capacity(directory, workload)
        source, target = Pages.random(workload), Pages(workload)
        with tempfile.TemporaryDirectory(prefix="ucm-adapt-bench-", dir=directory) as private:
            aligned = workload.block_size % mmap.PAGESIZE == 0
            direct = direct and aligned and supports_direct_io(Path(private))
            for number in range(rounds):
                with tempfile.TemporaryDirectory(dir=private) as scratch:
                    round_ = _Round(Path(scratch), workload, direct, source, target)
                    steps = (round_.dump, round_.cold_load, round_.warm_load, round_.lookup)
                    for index, (operation, step) in enumerate(zip(OPERATIONS, steps, strict=True)):
                        progress((number + index / len(OPERATIONS)) / rounds, operation)
                        samples[operation].append(step())
    except OSError as error:
        raise BenchError(f'cannot measure "{directory}": {error.strerror}') from None
    timings = [
        Timing(operation, *map(statistics.median, zip(*pairs, strict=True)))
        for operation, pairs in samples.items()
    ]
    return Report(str(directory), workload, rounds, direct, timings)


def _require_capacity(directory: Path, workload: Workload) -> None:
    """Raises `BenchError` if the workload does not fit on the mount or in memory.

    The mount holds the blocks twice: in the store and as raw files. Memory holds them three times:
    as the source, as the target, and in the memory tier.
    """
    usage = shutil.disk_usage(directory)
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    limits = [("memory", 3 * workload.size, memory)]
    # Some FUSE mounts report a size of 0, and then their free space is not known.
    if usage.total:
        limits.append((f'free space in "{directory}"', 2 * workload.size, usage.free))
    for what, needed, available in limits:
        if needed > available:
            raise BenchError(
                f"this needs {needed >> 20} MiB of {what}, and there is {available >> 20} MiB; "
                "lower --total-size"
            )


class _Round:
    """One run of each operation, in an empty directory.

    Each operation returns the store's seconds and then the raw files' seconds. `dump` must run
    first, since the others read what it wrote.
    """

    def __init__(
        self, directory: Path, workload: Workload, direct: bool, source: Pages, target: Pages
    ) -> None:
        self._directory = directory
        self._workload = workload
        self._direct = direct
        self._source = source
        self._target = target
        self._hashes = [os.urandom(32) for _ in range(workload.blocks)]
        self._chunks = [
            Chunk(self._hashes[each[-1]], each[0], len(each)) for each in workload.chunks
        ]
        threads = StoreConfig.posix_data_trans_concurrency
        self._raw = RawFiles(directory / "raw", workload, threads, direct)

    def dump(self) -> tuple[float, float]:
        source = self._source
        with self._store("Posix") as store:
            store_s = seconds(
                lambda: finish(
                    store.dump(_PARTITION, self._chunks, source.memory, source.slots),
                    len(self._hashes),
                )
            )
        return store_s, seconds(lambda: self._raw.write(source))

    def cold_load(self) -> tuple[float, float]:
        drop_from_page_cache(self._directory)
        with self._store("Posix") as store:
            return self._load(store), self._read(self._raw.read)

    def warm_load(self) -> tuple[float, float]:
        with self._store("Cache|Posix") as store:
            # The first two reads are not timed. They fill the memory tier and the page cache.
            self._load(store)
            self._raw.read_through_page_cache(self._target)
            return self._load(store), self._read(self._raw.read_through_page_cache)

    def lookup(self) -> tuple[float, float]:
        with self._store("Posix") as store:
            store_s = seconds(
                lambda: finish(
                    store.lookup_prefix(
                        _PARTITION, self._hashes, chunk_blocks=self._workload.chunk_blocks
                    ),
                    len(self._hashes),
                )
            )
        return store_s, seconds(self._raw.stat)

    def _load(self, store: Store) -> float:
        return self._read(
            lambda target: finish(
                store.load(_PARTITION, self._chunks, target.memory, target.slots), len(self._hashes)
            )
        )

    def _read(self, read: Callable[[Pages], None]) -> float:
        return self._target.time_fill(self._source, lambda: read(self._target))

    @contextlib.contextmanager
    def _store(self, pipeline: str) -> Iterator[Store]:
        """Opens a new store, so that an operation finds nothing in memory from the one before."""
        store = Store(
            StoreConfig(
                [str(self._directory)],
                store_pipeline=pipeline,
                cache_buffer_capacity_gb=self._workload.cache_gb,
                io_direct=self._direct,
                timeout_ms=_TIMEOUT_MS,
                lookup_timeout_ms=_TIMEOUT_MS,
                max_queued_blocks=max(StoreConfig.max_queued_blocks, self._workload.blocks),
            )
        )
        try:
            store.prepare(self._target.memory)
            yield store
        finally:
            # After Ctrl-C, the command must not wait for the rest of a dump.
            store.close(drain=0)
