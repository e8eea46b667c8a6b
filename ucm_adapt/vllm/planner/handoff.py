"""A prompt's way from the server that prefills it to the one that decodes it, through the store.

The first answers before its saves are written, and names the last block that is on its way. The
second looks the prompt up until it hits that far, since blocks are written in no order.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from ucm_adapt.keys import Chain
from ucm_adapt.vllm.planner.coverage import Coverage
from ucm_adapt.vllm.planner.groups import Group, Groups

_FIRST_PAUSE_S = 0.002
_LONGEST_PAUSE_S = 0.05


class Promise:
    """The prefill server's side. It names nothing that will not come, as far as it can know."""

    def __init__(self, groups: Groups, prompt_tokens: int, lookahead: int) -> None:
        self.reach = groups.longest_hit(prompt_tokens, lookahead)
        self._groups = groups
        self._coverage = Coverage(groups)

    def note(self, group: Group, positions: Iterable[int]) -> None:
        """These are stored, or on their way."""
        self._coverage.note(group, positions)

    def last_block(self, chain: Chain, saved: Sequence[int]) -> bytes | None:
        groups, span = self._groups, self._groups.span
        reach = min([self.reach, *(saved[g.index] * g.block_tokens for g in groups.lasting)])
        end = self._coverage.last_boundary(reach)
        return chain.of(span, end // span - 1, end // span)[0] if end else None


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
