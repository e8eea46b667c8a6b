"""Looks for a longer hit among the blocks that were stored in format 1."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence

from ucm_adapt.keys import Chain
from ucm_adapt.store import Task
from ucm_adapt.vllm.planner.search.prefix_lookup import PrefixLookup
from ucm_adapt.vllm.planner.search.tiers import Tiers


class Format1Lookup:
    """Runs beside a request's lookup in format 2.

    Format 1 has a file for every block, so a whole lookup is slow. It is made only for a prompt of
    which format 1 has the first block, and also the first block that format 2 lacks. Other prompts
    cost one or two questions. A hit comes from one format alone, and its request saves it in
    format 2, so each prefix is read from format 1 about once.
    """

    def __init__(
        self,
        tiers: Tiers,
        chain: Chain,
        tokens: Sequence[int],
        format_2: PrefixLookup,
        fresh: bool,
        exact: bool,
    ) -> None:
        """`tiers` and `chain` are format 1's. `fresh` and `exact` are as for `PrefixLookup`."""
        self.result: PrefixLookup | None = None  # the whole lookup, if one was worth making
        self._tiers = tiers
        self._chain = chain
        self._tokens = tokens
        self._format_2 = format_2
        self._fresh = fresh
        self._exact = exact
        self._steps = self._all_steps()
        self._awaited = next(self._steps, None)

    def poll(self, timeout: float = 0) -> bool:
        """As `PrefixLookup.poll`. The timeout counts from the start of the lookup in format 2."""
        deadline = self._format_2.started + timeout
        while (awaited := self._awaited) is not None:
            if isinstance(awaited, Task):
                if not awaited.wait(deadline - time.monotonic()):
                    return False
            elif not awaited.poll(deadline - awaited.started):
                return False
            self._awaited = next(self._steps, None)
        return True

    def cancel(self) -> None:
        if self._awaited is not None:
            self._awaited.cancel()

    def _all_steps(self) -> Iterator[Task | PrefixLookup]:
        groups, format_2 = self._tiers.groups, self._format_2
        if (first_block := self._ask_about(0)) is not None:
            yield first_block
            if not first_block.prefix():
                return
        yield format_2
        if format_2.error or format_2.hit >= format_2.longest_hit:
            return
        if format_2.hit and (next_block := self._ask_about(format_2.hit)) is not None:
            yield next_block
            if not next_block.prefix():
                return
        self._chain.extend(self._tokens, len(self._tokens) // groups.hash_block_size)
        self.result = PrefixLookup(
            self._tiers, self._chain, len(self._tokens), fresh=self._fresh, exact=self._exact
        )
        yield self.result

    def _ask_about(self, token: int) -> Task | None:
        """Asks about the block that starts at `token`, if every hit beyond that needs the block."""
        if not self._tiers.groups.full_attention:
            return None
        chain, group = self._chain, self._tiers.groups.full_attention[0]
        position = token // group.block_tokens
        chain.extend(self._tokens, (position + 1) * group.block_tokens // chain.unit)
        hashes = chain.of(group.block_tokens, position, position + 1)
        return self._tiers.look_up(chain.namespace, group, hashes, prefix=False, fresh=self._fresh)
