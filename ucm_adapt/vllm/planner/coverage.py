"""Where a later hit could end, given the blocks of one request that are stored or on their way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ucm_adapt.vllm.planner.groups import Group, Groups


class Coverage:
    """Only a window or a state can have gaps: full attention is saved from the start, in order."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._blocks: dict[Group, set[int]] = defaultdict(set)

    def note(self, group: Group, positions: Iterable[int]) -> None:
        if group in self._groups.fleeting:
            self._blocks[group].update(positions)

    def last_boundary(self, tokens: int) -> int:
        """The furthest place up to `tokens` that has every window and state. 0 if there is none."""
        groups, span = self._groups, self._groups.span
        for end in range(tokens // span * span, 0, -span):
            if all(self._blocks[g].issuperset(g.needed(end)[::-1]) for g in groups.fleeting):
                return end
        return 0
