"""Our store beside upstream's store, vLLM's file I/O, fio and memcpy."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import Row
from benchmarks.store import disk, fio, memory
from ucm_adapt.cli.arguments import count
from ucm_adapt.cli.bench import size
from ucm_adapt.tools.bench.workload import Workload

BLOCK_SIZES = (256 << 10, 4 << 20)
FRAGMENTS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--disk-size", type=size, default="64M", help="of one dump or cold load")
    parser.add_argument("--memory-size", type=size, default="256M", help="of one load from Cache")
    parser.add_argument(
        "--rounds", type=count, default=3, help="of dumps; other operations run more"
    )
    parser.add_argument("--kv-tokens", type=count, default=512, help="of real KV, for Compress")


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    fio.require()
    for block_size in BLOCK_SIZES:
        workload = Workload.within(args.memory_size, block_size, FRAGMENTS)
        yield memory.cache_load(workload, 5 * args.rounds)
        yield memory.checksum(workload, 5 * args.rounds)
    yield from memory.compress(args.kv_tokens, args.rounds)
    # The disk is measured last, because it can stay busy for a while after it has been written to.
    yield from disk.lookup(scratch / "lookup", 15 * args.rounds)
    for block_size in BLOCK_SIZES:
        workload = Workload.within(args.disk_size, block_size, FRAGMENTS)
        yield from disk.transfers(scratch / str(block_size), workload, args.rounds)
