"""A model's KV cache groups, and the blocks that a hit needs from each.

vLLM puts layers that keep the same kind of cache in one group, and gives a request one block table
for each group. A model with full attention in every layer has a single group.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from ucm_adapt.chain import chunk_size
from ucm_adapt.hits import StoredBlocks

# A model with compressed KV has its sliding windows saved once in so many tokens, and not with each
# chunk. One copy of DeepSeek V4's windows takes 23 MB, and so do 4,096 tokens of its compressed KV.
COMPRESSED_WINDOW_TOKENS = 4096
_FAR_INTO_A_REQUEST = 1 << 30


class GroupKind(enum.Enum):
    """What a group's layers keep of the tokens that came before."""

    FULL_ATTENTION = enum.auto()  # the KV of every token; MLA is of this kind too
    SLIDING_WINDOW = enum.auto()  # the KV of the latest tokens, as in chunked local attention
    RECURRENT = enum.auto()  # a Mamba-family state: one block, which sums up all earlier tokens
    RING = enum.auto()  # one block, for the latest tokens until there are enough to compress
    REPLAYED_WINDOW = enum.auto()  # a sliding window that vLLM computes again after each hit


_WINDOWED = (GroupKind.SLIDING_WINDOW, GroupKind.RECURRENT)
# A hit needs nothing of these, since a ring is empty wherever a hit can end.
_NOT_STORED = (GroupKind.RING, GroupKind.REPLAYED_WINDOW)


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
    is_compressed: bool = False  # whether a layer keeps one entry for several tokens

    @property
    def is_stored(self) -> bool:
        return self.kind not in _NOT_STORED

    @property
    def window_tokens(self) -> int:
        """The most of its latest tokens that a long request needs. Full attention needs all."""
        start = self.skipped_tokens(_FAR_INTO_A_REQUEST)
        return max(self._needed_tokens(_FAR_INTO_A_REQUEST), self._needed_tokens(start - 1))

    @property
    def least_window_tokens(self) -> int:
        """The fewest that it needs. That is none for chunked local attention, at a chunk's end."""
        return self._needed_tokens(self.skipped_tokens(_FAR_INTO_A_REQUEST))

    def needed_blocks(self, tokens: int) -> range:
        """The positions of the blocks that a request needs in order to resume after `tokens`.

        With 16-token blocks and `tokens=64`, full attention needs blocks 0 to 3, a window of 32
        tokens needs blocks 2 and 3, and a recurrent group needs block 3 alone. Local attention in
        chunks of 32 tokens needs none.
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
        return [*whole, needed.stop - 1] if needed and needed.stop % size else whole

    def _needed_tokens(self, tokens: int) -> int:
        return tokens - self.skipped_tokens(tokens)


class Groups:
    """A model's groups, in vLLM's order. Iterating gives only those that are stored.

    A *windowed* group is a sliding-window group or a recurrent one. vLLM frees such a group's
    older blocks while the request still runs, and a hit needs only the blocks just before its end.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.all = tuple(groups)
        self._stored = [group for group in groups if group.is_stored]
        self.full_attention = [group for group in groups if group.kind is GroupKind.FULL_ATTENTION]
        self.windowed = [group for group in groups if group.kind in _WINDOWED]
        self.recurrent = [group for group in groups if group.kind is GroupKind.RECURRENT]
        # With block sizes of 32 and 48, a hash is taken every 16 tokens, so that each block of
        # either group has one, and a hit can end every 96 tokens, where both groups end a block.
        self.hash_block_size = math.gcd(*(group.block_tokens for group in self))
        self.alignment = math.lcm(*(group.block_tokens for group in groups))
        # In format 2, a windowed group needs a hash only where a hit can end.
        self.hash_interval = math.gcd(
            self.alignment, *(group.block_tokens for group in self.full_attention)
        )
        self.chunk_tokens = max(
            group.chunk_blocks * group.block_tokens for group in self.full_attention or self
        )
        # Full attention can compute a hit's last token again. No other kind can be wound back.
        self.can_wind_back = len(self.full_attention) == len(groups)
        # Only on such a model can a request keep the part of a load that came before a failure.
        self.is_single_full_attention = len(groups) == 1 and not self.windowed

    def __iter__(self) -> Iterator[Group]:
        return iter(self._stored)

    def __getitem__(self, index: int) -> Group:
        return self.all[index]

    def in_format_1(self) -> Groups:
        """The same groups as format 1 stores them, with a file for each block."""
        return Groups(
            [replace(g, chunk_blocks=1, shards=g.format_1_shards or g.shards) for g in self.all]
        )

    def align_down(self, tokens: int) -> int:
        """The last position, up to `tokens`, at which a hit can end."""
        return tokens // self.alignment * self.alignment

    def boundaries(self, tokens: int) -> range:
        """Every position, up to `tokens`, at which a hit can end. The furthest comes first."""
        return range(self.align_down(tokens), 0, -self.alignment)

    def longest_hit(self, prompt_tokens: int, lookahead: int) -> int:
        """The most tokens that a later request with this very prompt could load.

        vLLM has to compute at least one token of a prompt, so the hit has to end before the last
        token unless the model can be wound back.
        """
        return self.align_down(prompt_tokens - max(lookahead, 0 if self.can_wind_back else 1))

    def new_windowed_blocks(self) -> StoredBlocks[Group]:
        """An empty record of one prompt's windowed chunks, each known by its last block."""
        return StoredBlocks({group: group.needed_chunks for group in self.windowed})


def in_chunks(groups: Sequence[Group], chunk_tokens: int) -> Groups:
    """Gives each group its chunks. `chunk_tokens` is the setting of that name."""
    size = chunk_size(chunk_tokens, Groups(groups).alignment)
    is_compressed = any(group.is_compressed for group in groups)

    def chunk_blocks(group: Group) -> int:
        # A chunk can span more tokens than `size`, if it holds only a short window at their end.
        # It must not hold more, since the workers' buffers are of that size.
        if is_compressed and group.kind is GroupKind.SLIDING_WINDOW and group.window_tokens <= size:
            return chunk_size(COMPRESSED_WINDOW_TOKENS, size) // group.block_tokens
        return size // group.block_tokens

    return Groups([replace(group, chunk_blocks=chunk_blocks(group)) for group in groups])
