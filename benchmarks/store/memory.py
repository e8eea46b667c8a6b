"""Measures what needs no disk: loads from the memory tier, the checksum and the codec."""

from __future__ import annotations

import contextlib
import ctypes
import os
import statistics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks import model
from benchmarks.results import Row, at_least
from benchmarks.sampling import Samples
from benchmarks.store.drivers import OurStore
from benchmarks.store.shapes import Shape
from ucm_adapt.store import StoreConfig, _native
from ucm_adapt.tools.bench.workload import Workload, seconds

CHECKSUM_GB_PER_S = 10
DECODE_GB_PER_S = 2

_BYTES_PER_SAMPLE = 256 << 20
_CODEC_REPEATS = 10


def cache_load(name: str, workload: Workload, rounds: int) -> Row:
    """Compares a load from the memory tier with a memcpy on the same number of threads."""
    work, threads = f"Load from Cache, {name}", StoreConfig.cache_stream_number
    print(work, file=sys.stderr)
    keys = [os.urandom(32) for _ in range(workload.blocks)]
    with (
        contextlib.closing(OurStore("Cache", None, workload)) as ours,
        ThreadPoolExecutor(threads) as pool,
    ):

        def copy_slice(thread: int) -> None:
            start, end = (workload.size * n // threads for n in (thread, thread + 1))
            ctypes.memmove(ours.target.address + start, ours.source.address + start, end - start)

        def memcpy() -> float:
            return ours.target.time_fill(
                ours.source, lambda: list(pool.map(copy_slice, range(threads)))
            )

        ours.dump(keys)
        samples = Samples().collect({"ours": lambda: ours.load(keys), "memcpy": memcpy}, rounds)
    speed, limit = (workload.size / samples.median(each) / 1e9 for each in ("ours", "memcpy"))
    return Row(work, "GB/s", speed, f"memcpy, {threads} threads", limit, at_least(0.9))


def checksum(shape: Shape, rounds: int) -> Row:
    """Compares the checksum with its target, which is lowered on a machine with a slow memcpy."""
    # A checksum covers one layer of one chunk.
    part_size = shape.chunk_bytes // shape.layers
    data, target = os.urandom(part_size), ctypes.create_string_buffer(part_size)
    repeats = _BYTES_PER_SAMPLE // part_size

    def copy() -> None:
        for _ in range(repeats):
            ctypes.memmove(target, data, part_size)

    measurements = {
        "ours": lambda: _native.time_checksum(data, repeats),
        "memcpy": lambda: seconds(copy) / repeats,
    }
    samples = Samples().collect(measurements, rounds)
    speed, copied = (part_size / samples.median(name) / 1e9 for name in measurements)
    floor, baseline = min((CHECKSUM_GB_PER_S, "the floor"), (copied / 2, "half of memcpy"))
    work = f"Checksum on one core, {part_size >> 10} KiB"
    return Row(work, "GB/s", speed, baseline, floor, at_least(1))


def compress(tokens: int, rounds: int) -> Iterator[Row]:
    """Measures the codec's ratio and speeds on a real model's KV."""
    print("Compress", file=sys.stderr)
    blocks, part_size = model.bf16_kv_blocks(tokens)
    timings = [_native.time_codec(block, part_size, 2, _CODEC_REPEATS) for block in blocks * rounds]
    file_sizes, encodes, decodes = zip(*timings, strict=True)
    size, stored = len(blocks[0]), statistics.mean(file_sizes)
    encode, decode = (size / statistics.median(times) / 1e9 for times in (encodes, decodes))
    yield Row(
        "Compress, a block of bf16 KV", "KiB", size / 1024, "its file", stored / 1024, at_least(1.4)
    )
    yield Row(
        "Compress, decoding on one core", "GB/s", decode, "the floor", DECODE_GB_PER_S, at_least(1)
    )
    yield Row("Compress, encoding on one core", "GB/s", encode, "decoding", decode, None)
