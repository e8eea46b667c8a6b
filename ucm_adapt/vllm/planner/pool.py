"""The engine's KV blocks, as the scheduler's half needs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

NO_BLOCK = 0  # in a block table, where a fleeting group has nothing


class Pool(Protocol):
    def size(self) -> int: ...
    def free(self) -> int: ...

    def table(self, request_id: str, group: int, first: int, end: int | None = None) -> list[int]:
        """Part of a request's block table, as it is now."""

    def is_cached(self, block_id: int, tokens: int) -> bool:
        """Whether the engine would itself serve the block to a hit of that many tokens."""

    def pin(self, block_ids: Sequence[int]) -> None: ...
    def unpin(self, block_ids: Sequence[int]) -> None: ...

    def forget(self, block_ids: set[int]) -> None:
        """Take the blocks out of the engine's prefix cache."""
