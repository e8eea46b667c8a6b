"""A model's cache groups: what each keeps of the past, and so what a hit needs from it."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass


class Keeps(enum.Enum):
    ALL = enum.auto()  # full attention and MLA
    WINDOW = enum.auto()  # the latest tokens
    STATE = enum.auto()  # one block, which sums up every token to its end


@dataclass(frozen=True, eq=False)
class Group:
    index: int
    block_tokens: int
    keeps: Keeps = Keeps.ALL
    # For each rank that has layers of this group, the shard that it reads.
    shards: tuple[tuple[int, int], ...] = ((0, 0),)
    # How many leading tokens the engine can do without, once it has computed so many.
    skipped: Callable[[int], int] = lambda tokens: 0

    def needed(self, tokens: int) -> range:
        """The blocks that let a request go on from `tokens`."""
        first = max(self.skipped(tokens), 0) // self.block_tokens
        return range(first, -(-tokens // self.block_tokens))


class Groups:
    """A *fleeting* group lets go of a request's older blocks while the request still runs."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = tuple(groups)
        self.lasting = [group for group in groups if group.keeps is Keeps.ALL]
        self.fleeting = [group for group in groups if group.keeps is not Keeps.ALL]
        self.states = [group for group in groups if group.keeps is Keeps.STATE]
        sizes = [group.block_tokens for group in groups]
        self.unit = math.gcd(*sizes)  # the tokens of one link of a chain
        self.span = math.lcm(*sizes)  # the tokens between places where a hit can end
        # Only then can a request keep the part of a load that came before a failure.
        self.is_plain = len(groups) == 1 and not self.fleeting

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups)

    def __getitem__(self, index: int) -> Group:
        return self._groups[index]

    def longest_hit(self, prompt_tokens: int, lookahead: int) -> int:
        """For this very prompt. A state cannot be wound back to leave a token to compute."""
        usable = prompt_tokens - max(lookahead, bool(self.fleeting))
        return usable // self.span * self.span
