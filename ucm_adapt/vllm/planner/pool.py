"""What the planner needs of vLLM's block pool. `scheduler/block_pool.py` implements it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

# vLLM's null block, which stands in a block table where a windowed group has freed its block.
NULL_BLOCK = 0


class BlockPool(Protocol):
    """The engine's KV blocks, named by their ids."""

    def size(self) -> int:
        """How many blocks the pool has."""

    def free(self) -> int:
        """How many blocks are on the free list."""

    def table(self, request_id: str, group: int, first: int, end: int | None = None) -> list[int]:
        """The ids at positions `first` to `end` of the request's block table, as it is now."""

    def is_cached(self, block_id: int, tokens: int) -> bool:
        """Whether vLLM's prefix cache would serve the block as the end of a hit of `tokens`."""

    def pin(self, block_ids: Sequence[int]) -> None:
        """Takes a reference to each block, so that vLLM cannot give it to another request."""

    def unpin(self, block_ids: Sequence[int]) -> None:
        """Drops one reference to each block. A block with none left goes back to the free list."""

    def forget(self, block_ids: set[int]) -> None:
        """Takes the blocks out of vLLM's prefix cache."""
