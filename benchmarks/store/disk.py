"""Measures dumps, cold loads and lookups on a disk, beside the peers and fio."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.results import Row, at_least, at_most
from benchmarks.sampling import Samples
from benchmarks.store import fio
from benchmarks.store.drivers import HELPED_PEER, PEERS, OurStore, PeerStore
from benchmarks.store.shapes import BLOCK_TOKENS, CHUNK_BLOCKS
from ucm_adapt.tools.bench.raw import drop_from_page_cache, supports_direct_io
from ucm_adapt.tools.bench.workload import BenchError, Workload

LOOKUP_BLOCKS = 2048
LOOKUP_SHARDS = 8
LOADS_PER_DUMP = 3

_Stores = Mapping[str, OurStore | PeerStore]


def transfers(scratch: Path, workload: Workload, rounds: int) -> Iterator[Row]:
    """Yields the rows for one rank's dumps and cold loads, beside the peers and the limit."""
    print("Dump and cold load", file=sys.stderr)
    dumps, loads = Samples(), Samples()
    with _stores(scratch, workload, ["Posix"], (*PEERS, HELPED_PEER)) as stores:
        limit = fio.Limit(scratch / "fio", workload.size)
        # An untimed round creates the fan-out directories, which a store in use already has. The
        # timed keys start with the same bytes, so they fall into the same directories.
        key_prefixes = [os.urandom(2) for _ in range(workload.blocks)]
        _dump_everywhere(stores, key_prefixes)
        for _ in range(rounds):
            keys = _keys(key_prefixes)
            writers: dict[str, Callable[[], float]] = {
                name: partial(limit.write, mode) for name, mode in fio.MODES.items()
            }
            dumps.collect(writers | {name: partial(s.dump, keys) for name, s in stores.items()})

            drop_from_page_cache(scratch)
            readers: dict[str, Callable[[], float]] = {
                name: partial(limit.read, mode) for name, mode in fio.MODES.items()
            }
            readers |= {name: partial(store.load, keys) for name, store in stores.items()}
            loads.collect(readers, LOADS_PER_DUMP)

    for work, samples in (("Dump", dumps), ("Cold load", loads)):
        speeds = {n: workload.size / samples.median(n) / 1e9 for n in (*stores, *fio.MODES)}
        print(f"  {work}:", "; ".join(f"{n} {s:.2f}" for n, s in speeds.items()), file=sys.stderr)
        yield from speed_rows(work, speeds)


def speed_rows(work: str, speeds: Mapping[str, float]) -> Iterator[Row]:
    """Compares our speed with the fastest peer's and with fio's, and tests fio's as a limit."""
    stores = ("Posix", *PEERS, HELPED_PEER)
    peer, mode, leader = (
        max(names, key=speeds.__getitem__) for names in (PEERS, fio.MODES, stores)
    )
    yield Row(work, "GB/s", speeds["Posix"], peer, speeds[peer], at_least(1.2))
    yield Row(work, "GB/s", speeds["Posix"], HELPED_PEER, speeds[HELPED_PEER], None)
    if speeds[leader] <= speeds[mode]:
        yield Row(work, "GB/s", speeds["Posix"], mode, speeds[mode], at_least(0.9))
    else:
        yield Row(work, "GB/s", speeds["Posix"], f"{mode}, which is no limit", speeds[mode], None)
    check = f"{work}, fio is a limit: the fastest store"
    yield Row(check, "GB/s", speeds[leader], mode, speeds[mode], at_most(1))


def lookup(scratch: Path, rounds: int) -> Iterator[Row]:
    """Yields the rows for the lookup of a stored prompt, beside the fastest peer.

    Each peer asks about one file for each block, whatever the number of ranks.
    """
    print("Lookup", file=sys.stderr)
    # A lookup does not read the blocks, so they can be small.
    workload = Workload(4096, 1, LOOKUP_BLOCKS, CHUNK_BLOCKS)
    with _stores(scratch, workload, ("Cache|Posix", "Posix"), PEERS, LOOKUP_SHARDS) as stores:
        keys = _dump_everywhere(stores, [b""] * LOOKUP_BLOCKS)
        posix = stores["Posix"]
        assert isinstance(posix, OurStore)
        lookups = {name: partial(store.lookup, keys) for name, store in stores.items()}
        lookups["sampled"] = partial(posix.lookup, keys, exact=False)
        samples = Samples().collect(lookups, rounds)
    best = min(PEERS, key=samples.median)
    for name, label, target in (
        ("sampled", "Posix, sampled", at_least(5)),
        ("Posix", "Posix, exact", None),
        ("Cache|Posix", "Cache|Posix, exact", at_least(5)),
    ):
        ours, theirs = (LOOKUP_BLOCKS / samples.median(each) / 1e6 for each in (name, best))
        work = f"Lookup of {LOOKUP_BLOCKS * BLOCK_TOKENS:,} tokens at TP {LOOKUP_SHARDS}, {label}"
        yield Row(work, "blocks/µs", ours, best, theirs, target)


@contextlib.contextmanager
def _stores(
    scratch: Path,
    workload: Workload,
    pipelines: Sequence[str],
    peers: Sequence[str],
    shards: int = 1,
) -> Iterator[_Stores]:
    scratch.mkdir()
    if not supports_direct_io(scratch):
        raise BenchError(f"{scratch} has no direct I/O; name another disk with --directory")
    stores: dict[str, OurStore | PeerStore] = {}
    try:
        for name in pipelines:
            stores[name] = OurStore(name, scratch / name, workload, shards)
        for number, name in enumerate(peers):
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
