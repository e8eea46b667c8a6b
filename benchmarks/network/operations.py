"""Counts the file operations that save, find and load 32k tokens of a 70B model at TP 8.

A chunk is read and written in runs, so the count depends on its real size, which is 10 MiB. The
whole prompt would be 10 GiB. So only the lookup runs on all chunks, which are tiny. The save and
the load run on some chunks of the real size, and their counts are scaled up.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import planning
from benchmarks.planning import BLOCK_TOKENS, CHUNK_BLOCKS
from benchmarks.results import Row, at_most
from ucm_adapt.cli.arguments import count
from ucm_adapt.store import Faults, Memory, Store, StoreConfig, Task, Use
from ucm_adapt.store.names import FORMAT_2
from ucm_adapt.tools.bench.workload import BenchError, finish
from ucm_adapt.vllm.messages import BlockRun

RANKS, CHUNKS, BUDGET = 8, 128, 20_000
# One rank's part of a block in each of 80 layers: K and V of one head of 128 channels, in bf16.
LAYER_BYTES = [BLOCK_TOKENS * 2 * 128 * 2] * 80
OPERATIONS = (
    *("open", "read", "write", "close", "stat", "touch", "chmod", "rename", "unlink"),
    *("mkdir", "list", "ping", "space", "revalidate"),
)
_HOUR_NS = 3600 * 10**9
_QUIET_S = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--real-chunks", type=count, default=8, help=f"of each rank's {CHUNKS}, to save and load"
    )


def measure(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    if args.real_chunks > CHUNKS:
        raise BenchError(f"--real-chunks is {args.real_chunks}, but the prompt has {CHUNKS}")
    tokens = planning.random_tokens(CHUNKS * CHUNK_BLOCKS * BLOCK_TOKENS + 1)
    planning.store_tiny(scratch, [tokens], RANKS)
    faults = Faults()
    with Store(StoreConfig([str(scratch)]).for_lookups(), faults=faults) as store:
        planning.plan_load(planning.new_planner(store, RANKS), tokens)
        found = _calls(faults)

    head = tokens[: args.real_chunks * CHUNK_BLOCKS * BLOCK_TOKENS + 1]
    run = planning.plan_save(planning.new_planner(None), head)
    saved, loaded = Counter[str](), Counter[str]()
    for rank in range(RANKS):
        root = _directory_in_use(scratch / "real", run)
        # The save is an hour old, so the load has to record its use in every file.
        saved += _transfer(Store.dump, root, run, rank, Use(time.time_ns() - _HOUR_NS))
        loaded += _transfer(Store.load, root, run, rank, Use.now())
        shutil.rmtree(root)

    scale, total = CHUNKS / args.real_chunks, 0.0
    for step, calls, factor in (
        ("save", saved, scale),
        ("find", found, 1),
        ("load", loaded, scale),
    ):
        total += factor * calls.total()
        each = ", ".join(f"{factor * number:,.0f} {name}" for name, number in calls.items())
        print(f"  {step}: {each}", file=sys.stderr)
    work = "File operations to save, find and load 32k tokens at TP 8"
    yield Row(work, "calls", total, "the budget", BUDGET, at_most(1))


def _directory_in_use(root: Path, run: BlockRun) -> Path:
    """Creates the fan-out directories that the run needs, since a full store has them all."""
    for name in run.hashes:
        fan_out = root / FORMAT_2.top / planning.NAMESPACE.hex() / name.hex()[:3]
        fan_out.mkdir(parents=True, exist_ok=True)
    return root


def _transfer(
    method: Callable[..., Task], root: Path, run: BlockRun, rank: int, use: Use
) -> Counter[str]:
    """Runs one rank's dump or load in a new store, whose memory tier is empty."""
    kv = bytearray(CHUNK_BLOCKS * sum(LAYER_BYTES))
    memory = Memory.from_buffer(kv, LAYER_BYTES, chunk_blocks=CHUNK_BLOCKS)
    slots = [block % CHUNK_BLOCKS for block in range(run.blocks)]
    faults = Faults()
    with Store(StoreConfig([str(root)], cache_buffer_capacity_gb=0.25), faults=faults) as store:
        task = method(store, planning.partition(run, rank), run.chunks, memory, slots, use=use)
        finish(task, run.blocks)
        return _calls(faults)


def _calls(faults: Faults) -> Counter[str]:
    """The calls of each operation, once the store's background work has ended."""
    before = None
    while (calls := +Counter({name: faults.calls(name) for name in OPERATIONS})) != before:
        before = calls
        time.sleep(_QUIET_S)
    return calls
