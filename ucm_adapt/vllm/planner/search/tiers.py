"""The two places in which the scheduler can find a chunk: the workers' memory, and storage."""

from __future__ import annotations

import copy
from collections.abc import Sequence

from ucm_adapt.store import Chunk, ChunkPartition, Partition, Store, Task
from ucm_adapt.vllm.planner.chains import AnyChain, hash_at, owner_of
from ucm_adapt.vllm.planner.groups import Group, Groups
from ucm_adapt.vllm.planner.search.memory_index import MemoryIndex


class Tiers:
    """`memory_index` answers at once for the memory tiers, and the methods ask storage.

    A question covers every shard of the group. Its task is None if there is nothing to ask.
    """

    def __init__(self, store: Store | None, groups: Groups, has_memory_tier: bool = True) -> None:
        """`store` is None if the pipeline has no shared stage."""
        self.groups = groups
        self.has_memory_tier = has_memory_tier
        self.has_storage = store is not None
        self.memory_index = MemoryIndex(groups)
        self._store = store

    def in_format_1(self) -> Tiers:
        """The same tiers, for the blocks that were stored in format 1."""
        tiers = copy.copy(self)
        tiers.groups = self.groups.in_format_1()
        return tiers

    def find_prefix(
        self, chain: AnyChain, group: Group, positions: range, *, exact: bool, fresh: bool
    ) -> Task | None:
        """Finds the leading blocks of `positions` that are stored, in whole chunks and a tail."""
        hashes = chain.of(group.block_tokens, positions.start, positions.stop)
        if self._store is None or not hashes:
            return None
        return self._store.lookup_prefix(
            _partitions(chain.namespace, group, owner_of(chain)),
            hashes,
            chunk_blocks=group.chunk_blocks,
            first=positions.start,
            exact=exact,
            fresh=fresh,
        )

    def find_chunks(
        self,
        chain: AnyChain,
        group: Group,
        last_blocks: Sequence[int],
        fresh: bool = False,
        prefix: bool = False,
    ) -> Task | None:
        """Finds the chunks that end with the blocks at these positions. See `Store.lookup`."""
        hashes = [hash_at(chain, group, position) for position in last_blocks]
        if (owner := owner_of(chain)) is None:
            return self.look_up(chain.namespace, group, hashes, prefix, fresh)
        if self._store is None or not hashes:
            return None
        asked = set(last_blocks)
        chunks = []
        for block, last in zip(hashes, last_blocks, strict=True):
            # The metrics count a block once, so a chunk leaves out those of a shorter one.
            positions = group.chunk_ending_at(last + 1)
            first = next((at + 1 for at in positions[-2::-1] if at in asked), positions.start)
            chunks.append(Chunk(block, first, last + 1 - first))
        partitions = _partitions(chain.namespace, group, owner)
        return self._store.lookup(partitions, chunks, prefix=prefix, fresh=fresh)

    def look_up(
        self, namespace: bytes, group: Group, hashes: list[bytes], prefix: bool, fresh: bool = False
    ) -> Task | None:
        """Finds blocks in format 1. See `Store.lookup`."""
        if self._store is None or not hashes:
            return None
        return self._store.lookup(_partitions(namespace, group), hashes, prefix=prefix, fresh=fresh)


def _partitions(
    namespace: bytes, group: Group, owner: bytes | None = None
) -> list[Partition] | list[ChunkPartition]:
    shards = sorted({shard for _, shard in group.shards})
    if owner is None:
        return [Partition(namespace, group.index, shard) for shard in shards]
    return [ChunkPartition(namespace, group.index, shard, owner) for shard in shards]
