"""A model's KV cache groups, and the blocks that a hit needs from each.

vLLM puts layers that keep the same kind of cache in one group, and gives a request one block table
for each group. A model with full attention in every layer has a single group.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ucm_adapt.hits import StoredBlocks


class GroupKind(enum.Enum):
    """What a group's layers keep of the tokens that came before."""

    FULL_ATTENTION = enum.auto()  # the KV of every token; MLA is of this kind too
    SLIDING_WINDOW = enum.auto()  # the KV of the latest tokens
    RECURRENT = enum.auto()  # a Mamba-family state: one block, which sums up all earlier tokens


@dataclass(frozen=True, eq=False)
class Group:
    """One of vLLM's KV cache groups."""

    index: int
    block_tokens: int
    kind: GroupKind = GroupKind.FULL_ATTENTION
    # A (rank, shard) pair for each rank that has layers of this group.
    shards: tuple[tuple[int, int], ...] = ((0, 0),)
    # vLLM's `get_num_skipped_tokens`: of so many computed tokens, how many it no longer needs.
    skipped_tokens: Callable[[int], int] = lambda tokens: 0
    chunk_blocks: int = 1  # a whole chunk ends after every so many blocks
    format_1_shards: tuple[tuple[int, int], ...] = ()  # `shards` in format 1, if they differ

    def needed_blocks(self, tokens: int) -> range:
        """The positions of the blocks that a request needs in order to resume after `tokens`.

        With 16-token blocks and `tokens=64`, full attention needs blocks 0 to 3, a window of 32
        tokens needs blocks 2 and 3, and a recurrent group needs block 3 alone.
        """
        first = max(self.skipped_tokens(tokens), 0) // self.block_tokens
        return range(first, -(-tokens // self.block_tokens))

    def chunk_start(self, position: int) -> int:
        """The last position, up to this one, at which a whole chunk starts."""
        return position - position % self.chunk_blocks

    def chunk_ending_at(self, end: int) -> range:
        """The positions of the blocks in the chunk whose last block is at `end - 1`.

        A chunk leaves out the blocks that no hit from its end on can need. With chunks of 16
        blocks and `end=32`, full attention has blocks 16 to 31, a window of 8 blocks has 24 to 31,
        and a recurrent group has block 31 alone.
        """
        needed = self.needed_blocks(end * self.block_tokens)
        return range(max(self.chunk_start(end - 1), needed.start), end)

    def needed_chunks(self, tokens: int) -> Sequence[int]:
        """The position of the last block of each chunk that a hit which ends at `tokens` needs."""
        needed, size = self.needed_blocks(tokens), self.chunk_blocks
        whole = range(self.chunk_start(needed.start) + size - 1, needed.stop, size)
        return [*whole, needed.stop - 1] if needed.stop % size else whole


class Groups:
    """All of a model's groups, in vLLM's order.

    A *windowed* group is a sliding-window group or a recurrent one. vLLM frees such a group's
    older blocks while the request still runs, and a hit needs only the blocks just before its end.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = tuple(groups)
        self.full_attention = [group for group in groups if group.kind is GroupKind.FULL_ATTENTION]
        self.windowed = [group for group in groups if group.kind is not GroupKind.FULL_ATTENTION]
        self.recurrent = [group for group in groups if group.kind is GroupKind.RECURRENT]
        # With block sizes of 32 and 48, a hash is taken every 16 tokens, so that each block of
        # either group has one, and a hit can end every 96 tokens, where both groups end a block.
        block_sizes = [group.block_tokens for group in groups]
        self.hash_block_size = math.gcd(*block_sizes)
        self.alignment = math.lcm(*block_sizes)
        self.chunk_tokens = max(group.chunk_blocks * group.block_tokens for group in groups)
        # Only on such a model can a request keep the part of a load that came before a failure.
        self.is_single_full_attention = len(groups) == 1 and not self.windowed

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups)

    def __getitem__(self, index: int) -> Group:
        return self._groups[index]

    def in_format_1(self) -> Groups:
        """The same groups as format 1 stores them, with a file for each block."""
        return Groups(
            [replace(g, chunk_blocks=1, shards=g.format_1_shards or g.shards) for g in self._groups]
        )

    def align_down(self, tokens: int) -> int:
        """The last position, up to `tokens`, at which a hit can end."""
        return tokens // self.alignment * self.alignment

    def boundaries(self, tokens: int) -> range:
        """Every position, up to `tokens`, at which a hit can end. The furthest comes first."""
        return range(self.align_down(tokens), 0, -self.alignment)

    def longest_hit(self, prompt_tokens: int, lookahead: int) -> int:
        """The most tokens that a later request with this very prompt could load.

        vLLM has to compute at least one token of a prompt. Attention can compute its last token
        again, but a state cannot be wound back, so a windowed model's hit has to end earlier.
        """
        return self.align_down(prompt_tokens - max(lookahead, 1 if self.windowed else 0))

    def new_windowed_blocks(self) -> StoredBlocks[Group]:
        """An empty record of one prompt's windowed chunks, each known by its last block."""
        return StoredBlocks({group: group.needed_chunks for group in self.windowed})
