"""Chooses the positions at which one request's chunks end.

A whole chunk ends at every multiple of the chunk size. A *tail* is a chunk that ends sooner, at a
position where a later hit is likely to end: the prompt's end, the answer's end, or a state that
vLLM has kept. With chunks of 256 tokens, a prompt of 300 and an answer of 100, the chunks are
tokens 0 to 256, 256 to 288, and 256 to 384.
"""

from __future__ import annotations

from ucm_adapt.vllm.planner.groups import Group, Groups


class ChunkEnds:
    """All groups share the tails, since a hit can end only where each of them ends a chunk."""

    def __init__(self, groups: Groups) -> None:
        self.groups = groups
        self._tails: set[int] = set()  # in tokens

    def add_tail(self, tokens: int) -> None:
        """Asks for a tail here. A position at which no hit can end is ignored."""
        if tokens % self.groups.alignment == 0:
            self._tails.add(tokens)

    def last_possible(self, group: Group, tokens: int) -> int:
        """The furthest that a chunk can end within `tokens`, in the group's blocks."""
        return self.groups.align_down(tokens) // group.block_tokens

    def may_need(self, group: Group, position: int) -> bool:
        """Whether any chunk could have this block. A short window's lie just before a boundary."""
        next_boundary = (
            self.groups.align_down(position * group.block_tokens) + self.groups.alignment
        )
        return position in group.needed_blocks(next_boundary)

    def between(self, group: Group, after: int, tokens: int) -> list[int]:
        """The ends beyond `after` blocks and within `tokens`, in order, in the group's blocks."""
        last, size = tokens // group.block_tokens, group.chunk_blocks
        tails = (tail // group.block_tokens for tail in self._tails)
        whole = range(group.chunk_start(after) + size, last + 1, size)
        return sorted({*whole, *(end for end in tails if after < end <= last)})
