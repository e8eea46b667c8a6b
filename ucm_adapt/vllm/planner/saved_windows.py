"""Tracks where a later hit on one request's saves could end."""

from __future__ import annotations

from collections.abc import Iterable

from ucm_adapt.vllm.planner.groups import Group, Groups


class SavedWindows:
    """The windows and states of one request that are stored, or on their way to the store.

    Only a windowed group can have gaps. Full attention is saved in order, from the first block.
    """

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._blocks = groups.new_windowed_blocks()

    def add(self, group: Group, last_blocks: Iterable[int]) -> None:
        """Records the chunks that end with the blocks at these positions."""
        if group in self._groups.windowed:
            self._blocks.add(group, last_blocks)

    def add_hit(self, tokens: int) -> None:
        """A lookup has found the windows and states of a hit that ends at `tokens`."""
        for group in self._groups.windowed:
            self._blocks.add(group, group.needed_chunks(tokens))

    def last_boundary(self, tokens: int) -> int:
        """The furthest boundary, up to `tokens`, that has every window and state, or else 0."""
        return next(self._blocks.hit_ends(self._groups.boundaries(tokens)), 0)
