"""The workloads that `scale` grows. They use the real planner and store, but no engine."""

from __future__ import annotations

import os
import random
import re
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import planning
from benchmarks.planning import BLOCK_TOKENS, CHUNK_BLOCKS
from ucm_adapt.sizes import GIB
from ucm_adapt.store import Chunk, ChunkPartition, Faults, Memory, Store, StoreConfig
from ucm_adapt.store.names import FORMAT_2
from ucm_adapt.tools.bench.workload import BenchError, finish
from ucm_adapt.vllm.planner.inputs import Inputs

# The memory tier is smaller than the long prompt's KV, so that KV has to stream through it.
TIER_BYTES = 16 << 20

_PARTITION = ChunkPartition(planning.NAMESPACE)
_BLOCK_BYTES = 4096
_SHARED_TOKENS = _OWN_TOKENS = 512
_REAL_CHUNKS = [Chunk(bytes([n]) * 32, n * CHUNK_BLOCKS, CHUNK_BLOCKS) for n in range(4)]
_REAL_BLOCKS = range(len(_REAL_CHUNKS) * CHUNK_BLOCKS)
# This is within the limit on hard links of every common file system.
_LINKS_PER_FILE = 30_000
_AMPLE_CAPACITY_GB = 1000
_BACKGROUND_S = 2


class Cost(NamedTuple):
    """The time that a case took, and the resident memory that it added and reached."""

    ms: float
    added_mb: float
    # The peak of the whole process, minus the memory that stands in for the engine's KV cache.
    peak_mb: float


class _Meter:
    """Measures memory from its creation onwards, and time from the last call of `start`."""

    def __init__(self, kv_bytes: int = 0) -> None:
        self._kv_mb = kv_bytes / 1e6
        self._before_mb = _memory_mb("VmRSS")
        self.start()

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        self._ms = 1e3 * (time.perf_counter() - self._started)

    def cost(self) -> Cost:
        peak = _memory_mb("VmHWM")
        return Cost(self._ms, peak - self._before_mb, peak - self._kv_mb)


class _Kv:
    """Random bytes that stand in for the engine's KV cache."""

    def __init__(self, blocks: int) -> None:
        self.size = blocks * _BLOCK_BYTES
        buffer = bytearray(os.urandom(_BLOCK_BYTES))
        buffer *= blocks
        self.memory = Memory.from_buffer(buffer, [_BLOCK_BYTES], chunk_blocks=CHUNK_BLOCKS)


def long_prompt(scratch: Path, length: int) -> Cost:
    """One request misses and is saved; then the same prompt is found and loaded."""
    blocks = length // BLOCK_TOKENS
    tokens, kv = planning.random_tokens(blocks * BLOCK_TOKENS + 1), _Kv(blocks)
    meter = _Meter(kv.size)
    with _open(Path(tempfile.mkdtemp(dir=scratch))) as store:
        store.prepare(kv.memory)
        planner = planning.new_planner(store)
        meter.start()
        run = planning.plan_save(planner, tokens)
        finish(store.dump(planning.partition(run), run.chunks, kv.memory, run.block_ids), blocks)
        run = planning.plan_load(planner, tokens)
        finish(store.load(planning.partition(run), run.chunks, kv.memory, run.block_ids), blocks)
        meter.stop()
        return meter.cost()


def long_queue(scratch: Path, requests: int) -> Cost:
    """Requests with a stored prefix arrive at once, and are then answered one in each step."""
    shared, root = planning.random_tokens(_SHARED_TOKENS), Path(tempfile.mkdtemp(dir=scratch))
    prompts = {str(n): shared + planning.random_tokens(_OWN_TOKENS) for n in range(requests)}
    planning.store_tiny(root, [shared])
    meter = _Meter()
    with _open(root) as store:
        planner = planning.new_planner(store)
        meter.start()
        for request_id, tokens in prompts.items():
            planner.add_request(request_id, Inputs(tokens), may_load=True)
        for request_id, tokens in prompts.items():
            planning.expect_match(planner, request_id, tokens, _SHARED_TOKENS)
            planner.build_plan({})
            planner.on_finished(request_id, 0)
        meter.stop()
        return meter.cost()


def start_up(root: Path, limited: bool) -> Cost:
    """Measures from the opening of a full store to its first hit. `limited` sets a capacity."""
    kv, faults = _Kv(len(_REAL_BLOCKS)), Faults()
    meter, slots = _Meter(kv.size), range(CHUNK_BLOCKS)
    with _open(root, faults, _AMPLE_CAPACITY_GB if limited else 0) as store:
        finish(store.lookup(_PARTITION, _REAL_CHUNKS, prefix=True), len(_REAL_CHUNKS))
        finish(store.load(_PARTITION, _REAL_CHUNKS[:1], kv.memory, slots), len(slots))
        meter.stop()
        if limited:
            # A write makes the store measure its disk usage, and the memory for that is counted
            # too.
            new = Chunk(os.urandom(32), 0, CHUNK_BLOCKS)
            finish(store.dump(_PARTITION, [new], kv.memory, slots), len(slots))
            time.sleep(_BACKGROUND_S)
            if faults.calls("list") < 2:
                raise BenchError("the store did not measure its usage")
        elif listings := faults.calls("list"):
            raise BenchError(f"start-up listed {listings} directories")
        return meter.cost()


def fill(scratch: Path, chunks: int) -> Path:
    """Creates a store of `chunks` files. A few are real chunks, and the rest are hard links."""
    root, kv = Path(tempfile.mkdtemp(dir=scratch)), _Kv(len(_REAL_BLOCKS))
    with _open(root) as store:
        finish(store.dump(_PARTITION, _REAL_CHUNKS, kv.memory, _REAL_BLOCKS), len(_REAL_BLOCKS))
    namespace, fan_outs = root / FORMAT_2.top / _PARTITION.namespace.hex(), 16**3
    for fan_out in range(min(fan_outs, chunks)):
        (namespace / f"{fan_out:03x}").mkdir(exist_ok=True)
    for number in range(chunks):
        if number % _LINKS_PER_FILE == 0:
            original = root / f"original-{number}"
            original.write_bytes(bytes(2 * _BLOCK_BYTES))
        name = f"{number * min(fan_outs, chunks) // chunks:03x}{random.getrandbits(244):061x}"
        os.link(original, f"{namespace}/{name[:3]}/{name}.0.0.{_PARTITION.owner.hex()}")
    return root


def _open(root: Path, faults: Faults | None = None, capacity_gb: float = 0) -> Store:
    config = StoreConfig(
        [str(root)],
        cache_buffer_capacity_gb=TIER_BYTES / GIB,
        posix_capacity_gb=capacity_gb,
        # The deadline is long, because a lookup that timed out would look fast.
        lookup_timeout_ms=30_000,
    )
    return Store(config, faults=faults)


def _memory_mb(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) * 1024 / 1e6
