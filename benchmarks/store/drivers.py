"""Drives our store and the peers through one interface: `dump`, `load` and `lookup`.

Each of those methods takes a key for each block, checks its result, and returns the seconds that
the operation took.
"""

from __future__ import annotations

import json
import random
import subprocess
from collections.abc import Sequence
from pathlib import Path

from benchmarks import peer_environment
from benchmarks.store.shapes import CHUNK_BLOCKS
from ucm_adapt.store import Chunk, ChunkPartition, Store, StoreConfig
from ucm_adapt.tools.bench.workload import BenchError, Pages, Workload, finish, seconds

PEERS = ("upstream, psync", "upstream, aio", "vLLM")
# vLLM has no such option. This shows how much of our lead comes from huge pages alone.
HELPED_PEER = "vLLM, given huge pages"


def chunks_of(keys: Sequence[bytes]) -> list[Chunk]:
    """Returns the chunks that hold the blocks of `keys`. A chunk has its last block's name."""
    starts = range(0, len(keys), CHUNK_BLOCKS)
    return [Chunk(keys[first + CHUNK_BLOCKS - 1], first, CHUNK_BLOCKS) for first in starts]


class OurStore:
    """Our store, in this process. It dumps to every one of its `shards`, and loads the first."""

    def __init__(
        self, pipeline: str, root: Path | None, workload: Workload, shards: int = 1
    ) -> None:
        self.source, self.target = Pages.random(workload), Pages(workload)
        # An engine that has run for a while gives a request blocks that are not neighbours.
        self._slots = random.sample(range(workload.blocks), workload.blocks)
        self._partitions = [ChunkPartition(bytes(16), shard=shard) for shard in range(shards)]
        if root is not None:
            root.mkdir(parents=True)
        config = StoreConfig(
            [] if root is None else [str(root)],
            store_pipeline=pipeline,
            cache_buffer_capacity_gb=workload.cache_gb * shards,
        )
        self._store = Store(config)
        self._store.prepare(self.source.memory)

    def dump(self, keys: Sequence[bytes]) -> float:
        arguments = (chunks_of(keys), self.source.memory, self._slots)

        def work() -> None:
            for partition in self._partitions:
                finish(self._store.dump(partition, *arguments), len(keys))

        return seconds(work)

    def load(self, keys: Sequence[bytes]) -> float:
        arguments = (self._partitions[0], chunks_of(keys), self.target.memory, self._slots)
        return self.target.time_fill(
            self.source, lambda: finish(self._store.load(*arguments), len(keys))
        )

    def lookup(self, keys: Sequence[bytes], exact: bool = True) -> float:
        def work() -> None:
            task = self._store.lookup_prefix(
                self._partitions, keys, chunk_blocks=CHUNK_BLOCKS, exact=exact
            )
            finish(task, len(keys))

        return seconds(work)

    def close(self) -> None:
        self._store.close(drain=0)


class PeerStore:
    """A peer's store, in a `peer_process` that does the timing and is idle between calls."""

    def __init__(self, name: str, root: Path, workload: Workload) -> None:
        root.mkdir(parents=True)
        self._name, self._log = name, root.with_suffix(".log")
        script = Path(__file__).with_name("peer_process.py")
        python = peer_environment.python_with_vllm_file_io()
        sizes = (workload.block_size, workload.fragments, workload.blocks)
        arguments = (python, "-I", script, name, root, *sizes)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                list(map(str, arguments)),
                cwd=root.parent,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._read_seconds()

    def dump(self, keys: Sequence[bytes]) -> float:
        return self._call("dump", keys)

    def load(self, keys: Sequence[bytes]) -> float:
        return self._call("load", keys)

    def lookup(self, keys: Sequence[bytes]) -> float:
        return self._call("lookup", keys)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _call(self, method: str, keys: Sequence[bytes]) -> float:
        # Upstream's keys are 16 bytes long.
        request = [method, [key[:16].hex() for key in keys]]
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._read_seconds()

    def _read_seconds(self) -> float:
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return float(line)
        raise BenchError(f"{self._name} failed:\n{self._log.read_text()[-2000:]}")
