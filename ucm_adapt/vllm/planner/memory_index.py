"""The scheduler's view of the workers' host-memory tiers, from their reports."""

from __future__ import annotations

from collections.abc import Iterable

from ucm_adapt.vllm.planner.groups import Groups


class Residents:
    """It can be a step behind, which costs a recompute at worst."""

    def __init__(self, groups: Groups) -> None:
        # A bit for each rank.
        self._all = [sum(1 << rank for rank, _ in group.shards) for group in groups]
        self._holders: list[dict[bytes, int]] = [{} for _ in groups]

    def has(self, group: int, block: bytes) -> bool:
        """Whether every rank that needs the block has it."""
        return self._holders[group].get(block) == self._all[group]

    def clear(self) -> None:
        for holders in self._holders:
            holders.clear()

    def update(self, rank: int, changes: Iterable[tuple[int, bytes, bool]]) -> None:
        for group, block, entered in changes:
            others = self._holders[group].pop(block, 0) & ~(1 << rank)
            if holders := others | entered << rank:
                self._holders[group][block] = holders
