"""Our store beside upstream's store, vLLM's file I/O, fio and memcpy."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

from benchmarks.results import Row
from benchmarks.store import disk, fio, footprint, memory, shapes
from ucm_adapt.cli.arguments import count
from ucm_adapt.cli.bench import size
from ucm_adapt.tools.bench.workload import BenchError

SECTIONS = ("memory", "compress", "lookup", "disk", "footprint")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--disk-size", type=size, default="160M", help="of one dump or cold load")
    parser.add_argument("--memory-size", type=size, default="320M", help="of one load from Cache")
    parser.add_argument(
        "--rounds", type=count, default=3, help="of dumps; other operations run more"
    )
    parser.add_argument("--kv-tokens", type=count, default=512, help="of real KV, for Compress")
    parser.add_argument(
        "--only", choices=SECTIONS, nargs="+", default=SECTIONS, help="for use with --print-only"
    )


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    if set(args.only) != set(SECTIONS) and not args.print_only:
        raise BenchError("--only would drop the other rows from the page; add --print-only")
    on_disk = shapes.LLAMA_70B_TP_8.workload(args.disk_size)
    if "disk" in args.only:
        fio.require()
    if "memory" in args.only:
        for shape in (shapes.LLAMA_70B_TP_8, shapes.LLAMA_8B):
            yield memory.cache_load(shape.name, shape.workload(args.memory_size), 5 * args.rounds)
            yield memory.checksum(shape, 5 * args.rounds)
    if "compress" in args.only:
        yield from memory.compress(args.kv_tokens, args.rounds)
    # The disk is measured last, because it can stay busy for a while after it has been written to.
    if "lookup" in args.only:
        yield from disk.lookup(scratch / "lookup", 15 * args.rounds)
    if "disk" in args.only:
        yield from disk.transfers(scratch / "transfers", on_disk, args.rounds)
    if "footprint" in args.only:
        yield from footprint.peaks(scratch / "footprint")
