"""Runs one peer, in the peers' environment: peer_process.py NAME ROOT BLOCK_SIZE FRAGMENTS BLOCKS

Each line of standard input is a JSON list of a method's name and its keys. The reply is a line with
the seconds that the method took.

In every peer's class, KV is an array that is indexed by block, fragment and byte. A method prepares
its arguments, and returns a function that does the work to be timed.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import json
import mmap
import os
import sys
import sysconfig
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

Array = Any
Work = Callable[[], object]

# The peers move whole blocks, so the fragments are copied through a staging buffer. That is done in
# batches of this size, so that the copies overlap the peer's I/O.
BATCH_BYTES = 4 << 20
# The default of vLLM's file tier, for each direction.
VLLM_THREADS = 16


def aligned(*shape: int, huge_pages: bool) -> Array:
    """Returns a page-aligned array of zeros, whose pages have already been touched."""
    mapping = mmap.mmap(-1, int(np.prod(shape)), flags=mmap.MAP_PRIVATE)
    if huge_pages:
        # A kernel without huge pages refuses the advice, and then our store has none either.
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    pages = np.frombuffer(mapping, np.uint8)
    pages[:] = 0
    return pages.reshape(shape)


def batches(staging: Array) -> list[slice]:
    step = max(1, BATCH_BYTES // staging[0].nbytes)
    return [slice(start, start + step) for start in range(0, len(staging), step)]


class Upstream:
    """Upstream's Posix store on whole blocks, as it runs below its Cache stage."""

    def __init__(self, root: str, staging: Array, engine: str) -> None:
        package = f"{sysconfig.get_path('platlib')}/ucm"
        ctypes.CDLL(f"{package}/shared/metrics/libmetrics.so", mode=os.RTLD_GLOBAL)
        sys.path.append(f"{package}/store/pipeline")
        from ucmpipelinestore import PipelineStore

        self.staging = staging
        settings = {
            "storage_backends": [root],
            "tensor_size": staging[0].nbytes,
            "shard_size": staging[0].nbytes,
            "block_size": staging[0].nbytes,
            "device_id": 0,
            "io_direct": True,
            "posix_io_engine": engine,
        }
        self.store = PipelineStore()
        self.store.Stack("Posix", f"{package}/store/posix/libposixstore.so", settings)

    def dump(self, keys: list[bytes], kv: Array) -> Work:
        plan = self._plan(keys)

        def work() -> None:
            tasks = []
            for batch, arguments in plan:
                self.staging[batch] = kv[batch]
                tasks.append(self.store.Dump(*arguments, 0))
            for task in tasks:
                self.store.Wait(task)

        return work

    def load(self, keys: list[bytes], kv: Array) -> Work:
        plan = self._plan(keys)

        def work() -> None:
            for batch, task in [(batch, self.store.Load(*arguments)) for batch, arguments in plan]:
                self.store.Wait(task)
                kv[batch] = self.staging[batch]

        return work

    def lookup(self, keys: list[bytes]) -> Callable[[], int]:
        ids = np.frombuffer(b"".join(keys), np.uint8)
        # `LookupOnPrefix` returns the index of the last hit.
        return lambda: self.store.LookupOnPrefix(ids) + 1

    def _plan(self, keys: list[bytes]) -> list[tuple[slice, tuple[Array, Array, Array]]]:
        """Returns each batch with its ids, its shards' indices and its blocks' addresses."""
        plan = []
        for batch in batches(self.staging):
            ids = np.frombuffer(b"".join(keys[batch]), np.uint8)
            addresses = np.array([[block.ctypes.data] for block in self.staging[batch]], np.uint64)
            plan.append((batch, (ids, array.array("Q", [0] * len(addresses)), addresses)))
        return plan


class Vllm:
    """The native module of vLLM's file tier, which takes whole blocks."""

    def __init__(self, root: str, staging: Array) -> None:
        import fs_io_C

        self.io, self.root, self.staging = fs_io_C, root, staging
        self.views = [memoryview(block).cast("B") for block in staging]
        self.pool = ThreadPoolExecutor(VLLM_THREADS)

    def dump(self, keys: list[bytes], kv: Array) -> Work:
        paths = self._paths(keys)
        temporary = [f"{path}.tmp" for path in paths]

        def move(batch: slice) -> None:
            self.staging[batch] = kv[batch]
            self.io.batch_store_block(temporary[batch], paths[batch], self.views[batch], True)

        return lambda: list(self.pool.map(move, batches(self.staging)))

    def load(self, keys: list[bytes], kv: Array) -> Work:
        paths = self._paths(keys)

        def move(batch: slice) -> None:
            self.io.batch_load_block(paths[batch], self.views[batch], True)
            kv[batch] = self.staging[batch]

        return lambda: list(self.pool.map(move, batches(self.staging)))

    def lookup(self, keys: list[bytes]) -> Callable[[], int]:
        paths = self._paths(keys)
        return lambda: sum(self.io.batch_lookup(paths))

    def _paths(self, keys: list[bytes]) -> list[str]:
        return [f"{self.root}/{key.hex()[:3]}/{key.hex()}" for key in keys]


PEERS = {
    "upstream, psync": functools.partial(Upstream, engine="psync"),
    "upstream, aio": functools.partial(Upstream, engine="aio"),
    "vLLM": Vllm,
    "vLLM, given huge pages": Vllm,
}


def serve(name: str, root: str, block_size: int, fragments: int, blocks: int) -> None:
    # Upstream logs to standard output, so the replies get a descriptor of their own.
    answer = functools.partial(print, file=os.fdopen(os.dup(1), "w"), flush=True)
    os.dup2(2, 1)
    size = block_size // fragments
    source, target = (
        aligned(fragments, blocks, size, huge_pages=True).swapaxes(0, 1) for _ in range(2)
    )
    source[:] = np.random.default_rng().integers(0, 256, source.shape, np.uint8)
    # The engine's KV is the same for every store, but neither peer asks for huge pages itself.
    staging = aligned(blocks, fragments, size, huge_pages=name.endswith("huge pages"))
    peer: Any = PEERS[name](root, staging)
    answer(0)

    for line in sys.stdin:
        method, hex_keys = json.loads(line)
        if method == "load":
            target[:] = staging[:] = 0
        kv = {"dump": [source], "load": [target], "lookup": []}[method]
        work = getattr(peer, method)([bytes.fromhex(key) for key in hex_keys], *kv)
        started = time.perf_counter()
        result = work()
        elapsed = time.perf_counter() - started
        if method == "load" and not np.array_equal(source, target):
            sys.exit("the bytes that were read differ from those that were written")
        if method == "lookup" and result != blocks:
            sys.exit(f"found {result} of {blocks} blocks")
        answer(elapsed)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
