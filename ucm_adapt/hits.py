"""The rule for where a hit can end, for any engine.

A model can keep several kinds of cache, and a request can resume at a position only if each kind
has what it needs there. Full attention needs every earlier block, a sliding window needs only the
last few, and a recurrent layer needs the one state that was taken at that very position.

For example, take blocks of 16 tokens, attention blocks that are stored up to token 96, and states
that are stored at tokens 32 and 64. A hit can end at 32 or at 64, but not at 48 or at 96.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

_Group = TypeVar("_Group", bound=Hashable)


class StoredBlocks(Generic[_Group]):
    """The blocks of one prompt that are stored, for each cache group that can limit its hit."""

    def __init__(self, needed_blocks: Mapping[_Group, Callable[[int], Sequence[int]]]) -> None:
        """`needed_blocks[group](end)` gives the blocks that a hit which ends at `end` needs."""
        self._needed_blocks = needed_blocks
        self._stored: dict[_Group, set[int]] = {group: set() for group in needed_blocks}

    def add(self, group: _Group, blocks: Iterable[int]) -> None:
        """Records these blocks as stored. A block is named by its position in the prompt."""
        self._stored[group].update(blocks)

    def hit_ends(self, candidates: Iterable[int]) -> Iterator[int]:
        """The candidates at which every group has what it needs, in the order given."""
        for end in candidates:
            # From the last block backwards, since the last is the likeliest to be missing.
            if all(
                self._stored[group].issuperset(reversed(needed_blocks(end)))
                for group, needed_blocks in self._needed_blocks.items()
            ):
                yield end
