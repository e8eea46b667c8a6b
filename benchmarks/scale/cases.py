"""The workloads that `scale` grows. They use the real planner and store, but no engine."""

from __future__ import annotations

import os
import random
import re
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ucm_adapt.keys import Chain
from ucm_adapt.sizes import GIB
from ucm_adapt.store import Faults, Partition, Store, StoreConfig
from ucm_adapt.store.names import TOP
from ucm_adapt.tools.bench.workload import BenchError, Pages, Workload, finish
from ucm_adapt.vllm.messages import Report
from ucm_adapt.vllm.planner.groups import Group, Groups
from ucm_adapt.vllm.planner.inputs import Inputs
from ucm_adapt.vllm.planner.options import PlannerOptions
from ucm_adapt.vllm.planner.planner import Match, Planner

BLOCK = 16
# The memory tier is smaller than the long prompt's KV, so that KV has to stream through it.
TIER_BYTES = 16 << 20

_PARTITION = Partition(bytes(16))
_BLOCK_BYTES = 4096
_SHARED_TOKENS = _OWN_TOKENS = 512
_REAL_HASHES = [bytes([n]) * 32 for n in range(64)]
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


class _UnlimitedBlockPool:
    """A stand-in for vLLM's block pool, which never runs out of blocks."""

    def size(self) -> int:
        return 1 << 30

    def free(self) -> int:
        return self.size()

    def table(self, request_id: str, group: int, first: int, end: int | None = None) -> list[int]:
        return list(range(first, end or first))

    def pin(self, block_ids: Sequence[int]) -> None:
        """No block is ever reused."""

    def unpin(self, block_ids: Sequence[int]) -> None:
        """No block is ever reused."""


def long_prompt(scratch: Path, length: int) -> Cost:
    """One request misses and is saved; then the same prompt is found and loaded."""
    blocks = length // BLOCK
    tokens, kv = _tokens(blocks * BLOCK + 1), _kv(blocks)
    meter = _Meter(len(kv.buffer))
    with _open(Path(tempfile.mkdtemp(dir=scratch))) as store:
        store.prepare(kv.memory)
        planner = _planner(store)
        meter.start()
        planner.add_request("miss", Inputs(tokens), may_load=True)
        _await_match(planner, "miss", len(tokens), expected=0)
        planner.on_allocated("miss")
        planner.on_scheduled("miss", 0, 0, length)
        planner.on_finished("miss", len(tokens))
        (save,) = planner.build_plan({}).saves
        finish(store.dump(_PARTITION, save.run.hashes, kv.memory, save.run.block_ids), blocks)
        planner.apply_report(Report(copied=[save.id], saved=[(save.id, blocks)]))

        planner.add_request("hit", Inputs(tokens), may_load=True)
        _await_match(planner, "hit", len(tokens), expected=blocks * BLOCK)
        planner.start_load("hit", Match(blocks * BLOCK))
        (run,) = planner.build_plan({}).loads[0].runs
        finish(store.load(_PARTITION, run.hashes, kv.memory, run.block_ids), blocks)
        meter.stop()
        return meter.cost()


def long_queue(scratch: Path, requests: int) -> Cost:
    """Requests with a stored prefix arrive at once, and are then answered one in each step."""
    shared, blocks = _tokens(_SHARED_TOKENS), _SHARED_TOKENS // BLOCK
    prompts = {str(number): shared + _tokens(_OWN_TOKENS) for number in range(requests)}
    chain, kv = Chain(_PARTITION.namespace, BLOCK), _kv(blocks)
    chain.extend(shared, blocks)
    meter = _Meter(len(kv.buffer))
    with _open(Path(tempfile.mkdtemp(dir=scratch))) as store:
        finish(store.dump(_PARTITION, chain.hashes, kv.memory, kv.slots), blocks)
        planner = _planner(store)
        meter.start()
        for request_id, tokens in prompts.items():
            planner.add_request(request_id, Inputs(tokens), may_load=True)
        for request_id, tokens in prompts.items():
            _await_match(planner, request_id, len(tokens), expected=_SHARED_TOKENS)
            planner.build_plan({})
            planner.on_finished(request_id, 0)
        meter.stop()
        return meter.cost()


def start_up(root: Path, limited: bool) -> Cost:
    """Measures from the opening of a full store to its first hit. `limited` sets a capacity."""
    kv, faults = _kv(len(_REAL_HASHES)), Faults()
    meter = _Meter(len(kv.buffer))
    with _open(root, faults, _AMPLE_CAPACITY_GB if limited else 0) as store:
        finish(store.lookup(_PARTITION, _REAL_HASHES, prefix=True), len(_REAL_HASHES))
        finish(store.load(_PARTITION, _REAL_HASHES[:1], kv.memory, [0]), 1)
        meter.stop()
        if limited:
            # A write makes the store measure its disk usage, and the memory for that is counted
            # too.
            finish(store.dump(_PARTITION, [os.urandom(32)], kv.memory, [0]), 1)
            time.sleep(_BACKGROUND_S)
            if faults.calls("list") < 2:
                raise BenchError("the store did not measure its usage")
        elif listings := faults.calls("list"):
            raise BenchError(f"start-up listed {listings} directories")
        return meter.cost()


def fill(scratch: Path, blocks: int) -> Path:
    """Creates a store of `blocks` files. A few are real blocks, and the rest are hard links."""
    root, kv = Path(tempfile.mkdtemp(dir=scratch)), _kv(len(_REAL_HASHES))
    with _open(root) as store:
        finish(store.dump(_PARTITION, _REAL_HASHES, kv.memory, kv.slots), len(_REAL_HASHES))
    namespace, fan_outs = root / TOP / _PARTITION.namespace.hex(), 16**3
    for fan_out in range(min(fan_outs, blocks)):
        (namespace / f"{fan_out:03x}").mkdir(exist_ok=True)
    for number in range(blocks):
        if number % _LINKS_PER_FILE == 0:
            original = root / f"original-{number}"
            original.write_bytes(bytes(2 * _BLOCK_BYTES))
        name = f"{number * min(fan_outs, blocks) // blocks:03x}{random.getrandbits(244):061x}"
        os.link(original, f"{namespace}/{name[:3]}/{name}.0.0")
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


def _planner(store: Store) -> Planner:
    return Planner(
        store,
        _UnlimitedBlockPool(),
        _PARTITION.namespace,
        Groups([Group(0, BLOCK)]),
        PlannerOptions(),
    )


def _await_match(planner: Planner, request_id: str, tokens: int, expected: int) -> None:
    while (matched := planner.match(request_id, tokens, 0)) is None:
        time.sleep(1e-4)
    if matched.tokens != expected:
        raise BenchError(f"request {request_id} got {matched.tokens} tokens, not {expected}")


def _tokens(count: int) -> list[int]:
    return random.choices(range(100_000), k=count)


def _kv(blocks: int) -> Pages:
    return Pages.random(Workload(_BLOCK_BYTES, 1, blocks))


def _memory_mb(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) * 1024 / 1e6
