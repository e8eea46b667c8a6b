"""The two places in which the scheduler can find a block: the workers' memory, and storage."""

from __future__ import annotations

from ucm_adapt.store import Partition, Store, Task
from ucm_adapt.vllm.planner.groups import Group, Groups
from ucm_adapt.vllm.planner.memory_index import MemoryIndex


class Tiers:
    """`memory_index` answers at once for the memory tiers, and `look_up` asks storage."""

    def __init__(self, store: Store | None, groups: Groups, has_memory_tier: bool = True) -> None:
        """`store` is None if the pipeline has no shared stage."""
        self.groups = groups
        self.has_memory_tier = has_memory_tier
        self.has_storage = store is not None
        self.memory_index = MemoryIndex(groups)
        self._store = store

    def look_up(
        self, namespace: bytes, group: Group, hashes: list[bytes], prefix: bool, fresh: bool = False
    ) -> Task | None:
        """Starts `Store.lookup` on every shard. Returns None if there is nothing to ask."""
        if self._store is None or not hashes:
            return None
        shards = sorted({shard for _, shard in group.shards})
        partitions = [Partition(namespace, group.index, shard) for shard in shards]
        return self._store.lookup(partitions, hashes, prefix=prefix, fresh=fresh)
