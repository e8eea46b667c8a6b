"""Drives our store and the peers through one interface: `dump`, `load` and `lookup`.

Each of those methods checks its result, and returns the seconds that the operation took.
"""

from __future__ import annotations

import json
import subprocess
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

from benchmarks import peer_environment
from ucm_adapt.store import Partition, Store, StoreConfig
from ucm_adapt.tools.bench.workload import BenchError, Pages, Workload, finish, seconds

PEERS = ("upstream, psync", "upstream, aio", "vLLM")

_PARTITION = Partition(bytes(16))


class OurStore:
    """Our store, in this process."""

    def __init__(self, pipeline: str, root: Path | None, workload: Workload) -> None:
        self.source, self.target = Pages.random(workload), Pages(workload)
        if root is not None:
            root.mkdir(parents=True)
        config = StoreConfig(
            [] if root is None else [str(root)],
            store_pipeline=pipeline,
            cache_buffer_capacity_gb=workload.cache_gb,
        )
        self._store = Store(config)
        self._store.prepare(self.source.memory)

    def dump(self, keys: Sequence[bytes]) -> float:
        kv = self.source
        return seconds(
            lambda: finish(self._store.dump(_PARTITION, keys, kv.memory, kv.slots), len(keys))
        )

    def load(self, keys: Sequence[bytes]) -> float:
        kv = self.target
        return kv.time_fill(
            self.source,
            lambda: finish(self._store.load(_PARTITION, keys, kv.memory, kv.slots), len(keys)),
        )

    def lookup(self, keys: Sequence[bytes]) -> float:
        return seconds(lambda: finish(self._store.lookup(_PARTITION, keys, prefix=True), len(keys)))

    def close(self) -> None:
        self._store.close(drain=0)


class PeerStore:
    """A peer's store, in a `peer_process` that does the timing and is idle between calls."""

    def __init__(self, name: str, root: Path, workload: Workload) -> None:
        root.mkdir(parents=True)
        self._name, self._log = name, root.with_suffix(".log")
        script = Path(__file__).with_name("peer_process.py")
        python = peer_environment.python_with_vllm_file_io()
        arguments = (python, "-I", script, name, root, *astuple(workload))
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
