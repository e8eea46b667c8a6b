"""A prompt's way from the server that prefills it to the one that decodes it, through the store.

The first answers before its saves are written, and names the last block that is on its way. The
second looks the prompt up until it hits that far, since blocks are written in no order.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from ucm_adapt.keys import Chain
from ucm_adapt.vllm.groups import Group, Groups

_FIRST_PAUSE_S = 0.002
_LONGEST_PAUSE_S = 0.05


class Promise:
    """The prefill server's side. It names nothing that will not come, as far as it can know."""

    def __init__(self, groups: Groups, prompt_tokens: int, lookahead: int) -> None:
        # The furthest that a hit of this prompt can reach. A state cannot be wound back.
        usable = prompt_tokens - max(lookahead, bool(groups.fleeting))
        self.reach = usable // groups.span * groups.span
        self._groups = groups
        self._blocks: dict[Group, set[int]] = defaultdict(set)

    def note(self, group: Group, positions: Iterable[int]) -> None:
        """These are stored, or on their way. Only a fleeting group can have gaps."""
        if group in self._groups.fleeting:
            self._blocks[group].update(positions)

    def last_block(self, chain: Chain, saved: Sequence[int]) -> bytes | None:
        groups, span = self._groups, self._groups.span
        reach = min([self.reach, *(saved[g.index] * g.block_tokens for g in groups.lasting)])
        for end in range(reach // span * span, 0, -span):
            if all(self._blocks[g].issuperset(g.needed(end)[::-1]) for g in groups.fleeting):
                return chain.of(span, end // span - 1, end // span)[0]
        return None


class Wait:
    """The decode server's side: when to look again for a hit of `tokens`, and when to give up."""

    def __init__(self, tokens: int, timeout: float) -> None:
        self.tokens = tokens
        self.started = time.monotonic()
        self.deadline = self.started + timeout
        self._pause = _FIRST_PAUSE_S

    def is_due(self, last_look: float) -> bool:
        if time.monotonic() < min(last_look + self._pause, self.deadline):
            return False
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_S)
        return True
