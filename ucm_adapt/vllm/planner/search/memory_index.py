"""The scheduler's index of the chunks in the workers' memory tiers."""

from __future__ import annotations

from collections.abc import Iterable

from ucm_adapt.vllm.planner.groups import Groups


class MemoryIndex:
    """Is built from the workers' reports, so that a lookup need not ask the workers.

    The index can be a step behind. A chunk that has just left a memory tier is then loaded from
    storage, or at worst computed again.
    """

    def __init__(self, groups: Groups) -> None:
        # For each group. A set of ranks is a bit mask: ranks 0 and 2 are 0b101.
        self._all_ranks = [sum(1 << rank for rank, _ in group.shards) for group in groups.all]
        self._ranks_by_hash: list[dict[bytes, int]] = [{} for _ in groups.all]

    def has(self, group: int, block: bytes) -> bool:
        """Whether every rank that needs the chunk with this hash has it in memory."""
        return self._ranks_by_hash[group].get(block) == self._all_ranks[group]

    def clear(self) -> None:
        for ranks_by_hash in self._ranks_by_hash:
            ranks_by_hash.clear()

    def update(self, rank: int, changes: Iterable[tuple[int, bytes, bool]]) -> None:
        """Each change is a group, a chunk's hash, and whether the chunk entered or left."""
        bit = 1 << rank
        for group, block, entered in changes:
            ranks = self._ranks_by_hash[group].pop(block, 0)
            ranks = ranks | bit if entered else ranks & ~bit
            if ranks:
                self._ranks_by_hash[group][block] = ranks
