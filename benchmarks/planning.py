"""Drives the real planner and store without an engine, for a model with one cache group."""

from __future__ import annotations

import random
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from ucm_adapt.store import ChunkPartition, Memory, Store, StoreConfig
from ucm_adapt.tools.bench.workload import BenchError, finish
from ucm_adapt.vllm.messages import BlockRun, Report
from ucm_adapt.vllm.planner.groups import Group, Groups
from ucm_adapt.vllm.planner.inputs import Inputs
from ucm_adapt.vllm.planner.options import PlannerOptions
from ucm_adapt.vllm.planner.planner import Match, Planner

NAMESPACE = bytes(16)
BLOCK_TOKENS = CHUNK_BLOCKS = 16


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


def new_planner(store: Store | None, ranks: int = 1, layerwise: bool = False) -> Planner:
    """`store` is for its lookups. Each rank has a shard of its own."""
    shards = tuple((rank, rank) for rank in range(ranks))
    groups = Groups([Group(0, BLOCK_TOKENS, shards=shards, chunk_blocks=CHUNK_BLOCKS)])
    options = PlannerOptions(ranks, layerwise=layerwise, uses_chunks=True)
    return Planner(store, _UnlimitedBlockPool(), NAMESPACE, groups, options)


def random_tokens(count: int) -> list[int]:
    return random.choices(range(100_000), k=count)


def await_match(planner: Planner, request_id: str, tokens: Sequence[int]) -> int:
    """Polls as an idle scheduler does, and returns the tokens that the request can load."""
    while (match := planner.match(request_id, len(tokens), 0)) is None:
        time.sleep(1e-4)
    return match.tokens


def expect_match(planner: Planner, request_id: str, tokens: Sequence[int], expected: int) -> None:
    if (matched := await_match(planner, request_id, tokens)) != expected:
        raise BenchError(f"request {request_id} got {matched} tokens, not {expected}")


def loadable(tokens: Sequence[int]) -> int:
    """The hit of a stored prompt that does not end with a whole block."""
    return len(tokens) // BLOCK_TOKENS * BLOCK_TOKENS


def plan_save(planner: Planner, tokens: Sequence[int]) -> BlockRun:
    """Runs a request that misses on one rank, and returns what the caller has to dump for it."""
    planner.add_request("miss", Inputs(tokens), may_load=True)
    expect_match(planner, "miss", tokens, 0)
    planner.on_allocated("miss")
    planner.on_scheduled("miss", 0, 0, len(tokens))
    planner.on_finished("miss", len(tokens))
    (save,) = planner.build_plan({}).saves
    planner.apply_report(Report(copied=[save.id], saved=[(save.id, save.run.blocks)]))
    return save.run


def plan_load(planner: Planner, tokens: Sequence[int]) -> BlockRun:
    """Looks up a stored prompt, and returns what each rank has to load."""
    planner.add_request("hit", Inputs(tokens), may_load=True)
    expect_match(planner, "hit", tokens, loadable(tokens))
    planner.start_load("hit", Match(loadable(tokens)))
    (run,) = planner.build_plan({}).loads[0].runs
    return run


def partition(run: BlockRun, shard: int = 0) -> ChunkPartition:
    assert run.owner is not None
    return ChunkPartition(NAMESPACE, run.group, shard, run.owner)


def store_tiny(root: Path, prompts: Iterable[Sequence[int]], ranks: int = 1) -> None:
    """Stores every rank's chunks of these prompts, with blocks of 8 bytes."""
    memory = Memory.from_buffer(bytearray(8), [8], chunk_blocks=CHUNK_BLOCKS)
    with Store(StoreConfig([str(root)], store_pipeline="Posix", io_direct=False)) as store:
        for tokens in prompts:
            run = plan_save(new_planner(None), tokens)
            for rank in range(ranks):
                task = store.dump(partition(run, rank), run.chunks, memory, [0] * run.blocks)
                finish(task, run.blocks)
