"""Measures a worker's peak memory while it saves and loads the largest chunks that we plan for."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import peer_environment
from benchmarks.results import Row, at_most
from benchmarks.store.drivers import chunks_of
from benchmarks.store.shapes import CHUNK_BLOCKS, LLAMA_70B
from ucm_adapt.sizes import GIB
from ucm_adapt.store import ChunkPartition, Faults, Store, StoreConfig
from ucm_adapt.tools.bench.workload import BenchError, Pages, finish

PIPELINES = ("Posix", "Cache|Posix", "Cache|Compress|Posix")
ALLOWANCE_MB = 256
TIER_BYTES = 256 << 20
# These are more than the tier or the allowance holds, and they are all asked for at once.
CHUNKS = 4
# Slow storage fills the buffers, and loads of a few layers each occupy every thread that reads.
DELAY_MS = 50
LAYERS_PER_LOAD = 10

_WORKER = f"import sys, {__name__} as footprint; print(footprint.work(*sys.argv[1:]))"


def peaks(scratch: Path) -> Iterator[Row]:
    """Yields a row for each pipeline, which runs in a new process."""
    print("Peak memory", file=sys.stderr)
    for pipeline in PIPELINES:
        scratch.mkdir()
        done = subprocess.run(
            [sys.executable, "-c", _WORKER, pipeline, scratch],
            cwd=peer_environment.ROOT,
            capture_output=True,
            text=True,
            check=False,
        )
        shutil.rmtree(scratch)
        if done.returncode:
            raise BenchError(f"the worker with {pipeline} failed:\n{done.stderr[-2000:]}")
        tier_mb = TIER_BYTES / 1e6 if pipeline.startswith("Cache") else 0
        work = f"Peak memory with chunks of {LLAMA_70B.chunk_bytes >> 20} MiB, {pipeline}"
        bound = f"the tier and {ALLOWANCE_MB} MB" if tier_mb else "the allowance"
        yield Row(work, "MB", int(done.stdout) / 1e6, bound, tier_mb + ALLOWANCE_MB, at_most(1))


def work(pipeline: str, root: str) -> int:
    """Returns the process's peak resident bytes, less those that stand in for the engine's KV."""
    workload = LLAMA_70B.workload(CHUNKS * LLAMA_70B.chunk_bytes)
    source, target = Pages.random(workload), Pages(workload)
    ctypes.memset(target.address, 0, workload.size)
    saved, loaded = source.memory, target.memory
    chunks = chunks_of([os.urandom(32) for _ in range(CHUNKS * CHUNK_BLOCKS)])
    partition, slots = ChunkPartition(bytes(16)), range(workload.blocks)
    config = StoreConfig([root], store_pipeline=pipeline, cache_buffer_capacity_gb=TIER_BYTES / GIB)
    faults = Faults()
    for operation in ("read", "write"):
        faults.inject(operation, delay_ms=DELAY_MS)
    with Store(config, faults=faults) as store:

        def load(layers: int) -> None:
            if config.has_memory_tier:
                store.clear_cache()
            runs = [range(first, first + layers) for first in range(0, LLAMA_70B.layers, layers)]
            for task in [store.load(partition, chunks, loaded, slots, parts=run) for run in runs]:
                finish(task, workload.blocks)

        store.prepare(saved)
        finish(store.dump(partition, chunks, saved, slots), workload.blocks)
        for layers in (LLAMA_70B.layers, LAYERS_PER_LOAD):
            target.time_fill(source, functools.partial(load, layers))
    peak = re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert peak is not None
    return int(peak[1]) * 1024 - 2 * workload.size
