"""Finds the longest prefix of one prompt for which every cache group has what it needs.

The lookup first goes forwards through the full-attention groups, which need every block from the
first. If those reach token 960, no hit can be longer. It then goes backwards from 960 through the
windowed groups, until it finds a boundary whose window and state are stored.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence

from ucm_adapt.hits import StoredBlocks
from ucm_adapt.keys import Chain
from ucm_adapt.store import Outcome, Task
from ucm_adapt.vllm.planner.groups import Group
from ucm_adapt.vllm.planner.memory_index import MemoryIndex
from ucm_adapt.vllm.planner.tiers import Tiers

# Going backwards, the first round tries 1 boundary, the next 16, the next 256, and so on.
_ROUND_GROWTH = 16

# The lookups that one round waits for: one for each group, or None where storage was not asked.
_Round = list[Task | None]


class PrefixLookup:
    """Runs in rounds on the store's threads, and `poll` starts each round after the first.

    The results are final once `poll` has returned True. A round that is late or fails keeps what
    it has found, so the hit is then the longest one within that.
    """

    def __init__(
        self,
        tiers: Tiers,
        chain: Chain,
        tokens: int,
        *,
        fresh: bool = False,
        shared_only: bool = False,
        known: Sequence[int] = (),
    ) -> None:
        """Starts the first round. `chain` already has the hashes of the request's `tokens`.

        `fresh` is as for `Store.lookup`. With `shared_only`, the memory tiers do not count, since
        other servers cannot see them. `known` is the `stored_blocks` of an earlier lookup of the
        same prompt, from which this one goes on.
        """
        self.hit = 0  # in tokens
        self.full_attention_hit = 0  # where the hit would end if there were no windowed group
        # For each group, how many leading blocks need no save, and how many need no read.
        self.stored_blocks = [0 for _ in tiers.groups]
        self.blocks_in_memory = [0 for _ in tiers.groups]
        # The group and hash of each block that a longer hit would need first.
        self.first_missing: list[tuple[int, bytes]] = []
        self.error = ""  # why storage did not give a whole answer
        self.started = time.monotonic()

        # These are for the metrics.
        self.slowest_round_s = 0.0
        self.uses_memory = tiers.has_memory_tier and not (known or shared_only)
        self.memory_lookups = 0  # in blocks
        self.memory_hits = 0

        self._tiers = tiers
        self._groups = tiers.groups
        self._chain = chain
        self._fresh = fresh
        self._known = known
        self._asks_storage = True
        self._memory = MemoryIndex(tiers.groups) if shared_only else tiers.memory_index
        self._rounds = self._all_rounds(tokens)
        self._round = next(self._rounds, None)

    def poll(self, timeout: float = 0) -> bool:
        """Goes on as far as storage has answered, and returns whether the lookup is done.

        It waits until `timeout` seconds after the lookup's start, so the waits of repeated calls
        do not add up.
        """
        while self._round is not None:
            for task in self._round:
                if task is not None and not self._has_answered(task, timeout):
                    return False
            self._round = next(self._rounds, None)
        return True

    def cancel(self) -> None:
        for task in filter(None, self._round or ()):
            task.cancel()

    def _has_answered(self, task: Task, timeout: float) -> bool:
        if not task.wait(self.started + timeout - time.monotonic()):
            return False
        self.slowest_round_s = max(self.slowest_round_s, task.elapsed())
        self.error = self.error or _error_of(task)
        return True

    def _all_rounds(self, tokens: int) -> Iterator[_Round]:
        groups = self._groups
        self.full_attention_hit = groups.align_down(self._chain.tokens)
        yield from self._forward_rounds()
        if not groups.windowed:
            self.hit = self.full_attention_hit
            return
        # vLLM needs a last token to compute, and a state cannot be wound back to leave it one.
        self.full_attention_hit = min(self.full_attention_hit, groups.align_down(tokens - 1))
        yield from self._backward_rounds()
        for group in groups.windowed:
            self.stored_blocks[group.index] = self.hit // group.block_tokens
            if self.hit < self.full_attention_hit:
                self._note_missing(group, self.full_attention_hit // group.block_tokens - 1)

    def _forward_rounds(self) -> Iterator[_Round]:
        """Looks in memory and in storage by turns, since each can fill a gap in the other."""
        stored = self.stored_blocks
        unfinished = {
            group: self._chain.of(
                group.block_tokens, 0, self.full_attention_hit // group.block_tokens
            )
            for group in self._groups.full_attention
        }
        for group, hashes in unfinished.items():
            self.blocks_in_memory[group.index] = self._advance_in_memory(group, hashes)
            self.memory_lookups += len(hashes)
            if self._known:
                stored[group.index] = max(stored[group.index], self._known[group.index])
        while unfinished:
            tasks = [
                self._ask_storage(group, hashes[stored[group.index] :], prefix=True)
                for group, hashes in unfinished.items()
            ]
            yield tasks
            for group, task in zip(list(unfinished), tasks, strict=True):
                stored[group.index] += task.prefix() if task else 0
                if not self._advance_in_memory(group, unfinished[group]) or self.error:
                    del unfinished[group]
            # Storage that found nothing before it failed is not asked again. Storage that found
            # something is only slow, and is still asked for the window or state that ends the hit.
            if self.error and not any(task and task.prefix() for task in tasks):
                self._asks_storage = False
        for group in self._groups.full_attention:
            stored_tokens = self._groups.align_down(stored[group.index] * group.block_tokens)
            self.full_attention_hit = min(self.full_attention_hit, stored_tokens)
            self._note_missing(group, stored[group.index])

    def _advance_in_memory(self, group: Group, hashes: list[bytes]) -> int:
        """Counts the next blocks as stored while they are in memory, and returns how many were."""
        start = end = self.stored_blocks[group.index]
        while end < len(hashes) and self._memory.has(group.index, hashes[end]):
            end += 1
        self.stored_blocks[group.index] = end
        self.memory_hits += end - start
        return end - start

    def _backward_rounds(self) -> Iterator[_Round]:
        """Tries the boundaries from the furthest back, and asks about each block only once."""
        windowed = self._groups.windowed
        found = self._groups.new_windowed_blocks()
        asked_from = {group: self.full_attention_hit // group.block_tokens for group in windowed}
        untried, round_size = self._groups.boundaries(self.full_attention_hit), 1
        while untried:
            boundaries, untried = untried[:round_size], untried[round_size:]
            round_size *= _ROUND_GROWTH
            questions = []
            for group in windowed:
                first = group.needed_blocks(boundaries[-1]).start
                questions.append(self._ask_both(group, range(first, asked_from[group]), found))
                asked_from[group] = first
            yield [task for _, task in questions]
            for group, (positions, task) in zip(windowed, questions, strict=True):
                if task is not None:
                    is_stored = (outcome is Outcome.OK for outcome in task.outcomes())
                    found.add(group, itertools.compress(positions, is_stored))
                    self._asks_storage &= not _error_of(task)
            self.hit = next(found.hit_ends(boundaries), 0)
            if self.hit:
                return

    def _ask_both(
        self, group: Group, positions: range, found: StoredBlocks[Group]
    ) -> tuple[list[int], Task | None]:
        """Adds the blocks that are in memory to `found`, and asks storage about the others.

        Returns the positions that storage was asked about, in the order of the task's outcomes.
        """
        hashes = self._chain.of(group.block_tokens, positions.start, positions.stop)
        in_memory, others = [], {}
        for position, block in zip(positions, hashes, strict=True):
            if self._memory.has(group.index, block):
                in_memory.append(position)
            else:
                others[position] = block
        found.add(group, in_memory)
        self.memory_lookups += len(hashes)
        self.memory_hits += len(in_memory)
        # The round may run out of time, so the blocks of the longest hit are asked about first.
        # The exception is a window that reaches back to the prompt's start: any leading part of
        # that is a hit, so it is asked about in order.
        if group.needed_blocks(self.full_attention_hit).start > 0:
            others = dict(reversed(others.items()))
        return list(others), self._ask_storage(group, list(others.values()), prefix=False)

    def _ask_storage(self, group: Group, hashes: list[bytes], prefix: bool) -> Task | None:
        if not self._asks_storage:
            return None
        return self._tiers.look_up(self._chain.namespace, group, hashes, prefix, self._fresh)

    def _note_missing(self, group: Group, position: int) -> None:
        # Past the prompt's last whole block there is no hash, and so nothing is missing.
        hashes = self._chain.of(group.block_tokens, position, position + 1)
        self.first_missing += [(group.index, block) for block in hashes]


def _error_of(task: Task) -> str:
    late = "it took longer than lookup_timeout_ms" if task.count(Outcome.EXPIRED) else ""
    return task.error() or late
