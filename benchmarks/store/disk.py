"""Measures dumps, cold loads and lookups on a disk, beside the peers and fio."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.results import Row, at_least
from benchmarks.sampling import Samples
from benchmarks.store import fio
from benchmarks.store.drivers import PEERS, OurStore, PeerStore
from ucm_adapt.tools.bench.raw import drop_from_page_cache, supports_direct_io
from ucm_adapt.tools.bench.workload import BenchError, Workload

LOOKUP_BLOCKS = 1000
LOADS_PER_DUMP = 2

_Stores = Mapping[str, OurStore | PeerStore]


def transfers(scratch: Path, workload: Workload, rounds: int) -> Iterator[Row]:
    """Yields the rows for dumps and cold loads, beside the fastest fio mode and peer."""
    block = workload.block_label
    print(f"Dump and cold load, {block}", file=sys.stderr)
    dumps, loads = Samples(), Samples()
    with _stores(scratch, workload, ["Posix"]) as stores:
        # An untimed round creates the fan-out directories, which a store in use already has. The
        # timed keys start with the same bytes, so they fall into the same directories.
        key_prefixes = [os.urandom(2) for _ in range(workload.blocks)]
        keys = _dump_everywhere(stores, key_prefixes)
        file_size = _our_files(scratch, keys)[0].stat().st_size
        for _ in range(rounds):
            keys = _keys(key_prefixes)
            writers: dict[str, Callable[[], float]] = {
                name: partial(fio.write, scratch, len(keys), file_size, mode)
                for name, mode in fio.WRITES.items()
            }
            dumps.collect(writers | {name: partial(s.dump, keys) for name, s in stores.items()})

            drop_from_page_cache(scratch)
            readers: dict[str, Callable[[], float]] = {
                name: partial(fio.read, scratch, _our_files(scratch, keys), mode)
                for name, mode in fio.READS.items()
            }
            readers |= {name: partial(store.load, keys) for name, store in stores.items()}
            loads.collect(readers, LOADS_PER_DUMP)

    for work, samples, fio_modes in (("Dump", dumps, fio.WRITES), ("Cold load", loads, fio.READS)):
        speed = {n: workload.size / samples.median(n) / 1e9 for n in ("Posix", *fio_modes, *PEERS)}
        print(f"  {work}:", "; ".join(f"{n} {s:.2f}" for n, s in speed.items()), file=sys.stderr)
        for baselines, target in ((fio_modes, at_least(0.9)), (PEERS, at_least(1))):
            best = min(baselines, key=samples.median)
            yield Row(f"{work}, {block}", "GB/s", speed["Posix"], best, speed[best], target)


def lookup(scratch: Path, rounds: int) -> Iterator[Row]:
    """Yields the rows for lookups with and without a memory tier, beside the fastest peer."""
    print("Lookup", file=sys.stderr)
    pipelines = ("Cache|Posix", "Posix")
    # A lookup does not read the blocks, so they can be small.
    with _stores(scratch, Workload(4096, 1, LOOKUP_BLOCKS), pipelines) as stores:
        keys = _dump_everywhere(stores, [b""] * LOOKUP_BLOCKS)
        samples = Samples().collect(
            {n: partial(store.lookup, keys) for n, store in stores.items()}, rounds
        )
    best = min(PEERS, key=samples.median)
    for pipeline in pipelines:
        ours, theirs = (LOOKUP_BLOCKS / samples.median(name) / 1e6 for name in (pipeline, best))
        work = f"Lookup of {LOOKUP_BLOCKS:,} known blocks, {pipeline}"
        yield Row(work, "blocks/µs", ours, best, theirs, at_least(5))


@contextlib.contextmanager
def _stores(scratch: Path, workload: Workload, pipelines: Sequence[str]) -> Iterator[_Stores]:
    scratch.mkdir()
    if not supports_direct_io(scratch):
        raise BenchError(f"{scratch} has no direct I/O; name another disk with --directory")
    stores: dict[str, OurStore | PeerStore] = {}
    try:
        for name in pipelines:
            stores[name] = OurStore(name, scratch / name, workload)
        for number, name in enumerate(PEERS):
            stores[name] = PeerStore(name, scratch / f"peer-{number}", workload)
        yield stores
    finally:
        for store in stores.values():
            store.close()


def _keys(prefixes: Sequence[bytes]) -> list[bytes]:
    return [prefix + os.urandom(32 - len(prefix)) for prefix in prefixes]


def _dump_everywhere(stores: _Stores, prefixes: Sequence[bytes]) -> list[bytes]:
    keys = _keys(prefixes)
    for store in stores.values():
        store.dump(keys)
    return keys


def _our_files(scratch: Path, keys: Sequence[bytes]) -> list[Path]:
    paths = {path.name.partition(".")[0]: path for path in (scratch / "Posix").rglob("*.*")}
    return [paths[key.hex()] for key in keys]
