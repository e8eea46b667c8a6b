"""Hands a prompt from the server that prefills it to the one that decodes it, through the store.

The producer answers before its saves are written, and names in its answer the last block that is
on its way. The consumer gets that name with the request. Chunks are written in no order, so the
consumer repeats its lookup until the hit reaches the named block.
"""

from __future__ import annotations

import time
from collections.abc import Sequence

from ucm_adapt.vllm.planner.chains import AnyChain, owner_of
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.saved_windows import SavedWindows

# The pause between a consumer's lookups doubles from the first of these to the second.
_FIRST_PAUSE_S = 0.002
_LONGEST_PAUSE_S = 0.05


class ProducerState:
    """A request that another server will decode."""

    def __init__(self, groups: Groups, prompt_tokens: int, lookahead: int) -> None:
        self.longest_hit = groups.longest_hit(prompt_tokens, lookahead)
        self._groups = groups

    def last_block(
        self, chain: AnyChain, saved: Sequence[int], windows: SavedWindows
    ) -> bytes | None:
        """The block to name: the end of the longest hit for which every block is on its way.

        `saved` has, for each group, the number of leading blocks that are stored or being saved.
        """
        groups = self._groups
        saved_tokens = (saved[group.index] * group.block_tokens for group in groups.full_attention)
        end = windows.last_boundary(min([self.longest_hit, *saved_tokens]))
        if not end:
            return None
        position = end // groups.alignment - 1
        return _name(chain, chain.of(groups.alignment, position, position + 1)[0])


class ConsumerState:
    """A request that waits, for at most `timeout` seconds, until its hit reaches `tokens`."""

    def __init__(self, tokens: int, timeout: float) -> None:
        self.tokens = tokens
        self.started = time.monotonic()
        self.deadline = self.started + timeout
        self._pause = _FIRST_PAUSE_S

    def should_look_again(self, last_lookup_started: float) -> bool:
        """Whether the pause is over. If it is, the next pause will be longer."""
        if time.monotonic() < min(last_lookup_started + self._pause, self.deadline):
            return False
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_S)
        return True


def named_tokens(chain: AnyChain, last_block: bytes) -> int:
    """Where the block of that name ends in the chain, or 0 if the chain has no such block."""
    for blocks in range(len(chain.hashes), 0, -1):
        if _name(chain, chain.hashes[blocks - 1]) == last_block:
            return blocks * chain.unit
    return 0


def _name(chain: AnyChain, block: bytes) -> bytes:
    """Format 2's hashes are the same in every namespace, so a name starts with the namespace.

    A consumer in another namespace then knows at once that nothing is coming for it.
    """
    return block if owner_of(chain) is None else chain.namespace + block[len(chain.namespace) :]
