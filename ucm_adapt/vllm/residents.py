"""The scheduler's view of the workers' host-memory tiers, from their reports."""

from __future__ import annotations

from collections.abc import Iterable


class Residents:
    """Has a block if every rank does. It can be a step behind, which costs a recompute at worst."""

    def __init__(self, ranks: int) -> None:
        self._all = (1 << ranks) - 1
        self._holders: dict[object, int] = {}  # a bit for each rank

    def __contains__(self, block: object) -> bool:
        return self._holders.get(block) == self._all

    def clear(self) -> None:
        self._holders.clear()

    def update(self, shard: int, changes: Iterable[tuple[int, bytes, bool]]) -> None:
        for _, block, entered in changes:
            others = self._holders.pop(block, 0) & ~(1 << shard)
            if holders := others | entered << shard:
                self._holders[block] = holders
