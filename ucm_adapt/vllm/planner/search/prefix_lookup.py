"""Finds the longest prefix of one prompt for which every cache group has what it needs.

The lookup first goes forwards through the full-attention groups, which need every block from the
first. If those reach token 960, no hit can be longer. It then goes backwards from 960 through the
windowed groups, until it finds a boundary whose window and state are stored.

A hit can end anywhere in full attention's chunks, of which a load can take a part. But a windowed
group's chunk has only what its own end needs, so those groups need a chunk that ends with the hit.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence

from ucm_adapt.hits import StoredBlocks
from ucm_adapt.store import Outcome, Task
from ucm_adapt.vllm.messages import BlockRun
from ucm_adapt.vllm.planner.chains import AnyChain, hash_at, stored_run
from ucm_adapt.vllm.planner.groups import Group
from ucm_adapt.vllm.planner.search.memory_index import MemoryIndex
from ucm_adapt.vllm.planner.search.tiers import Tiers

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
        chain: AnyChain,
        tokens: int,
        *,
        fresh: bool = False,
        shared_only: bool = False,
        known: Sequence[int] = (),
        exact: bool = True,
    ) -> None:
        """Starts the first round. `chain` already has the hashes of the request's `tokens`.

        `fresh` and `exact` are as for `Store.lookup_prefix`. With `shared_only`, the memory tiers
        do not count, since other servers cannot see them. `known` is the `stored_blocks` of an
        earlier lookup of the same prompt, from which this one goes on.
        """
        self.hit = 0  # in tokens
        # vLLM needs a last token to compute, and most models cannot be wound back to leave it one.
        loadable = chain.tokens if tiers.groups.can_wind_back else min(chain.tokens, tokens - 1)
        self.longest_hit = tiers.groups.align_down(loadable)  # if everything were stored
        self.full_attention_hit = 0  # where the hit would end if there were no windowed group
        # For each group, how many leading blocks need no save, and how many need no read.
        self.stored_blocks = [0] * len(tiers.groups.all)
        self.blocks_in_memory = [0] * len(tiers.groups.all)
        # The group and hash of each chunk with which a longer hit could go on.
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
        self._exact = exact
        self._asks_storage = True
        self._memory = MemoryIndex(tiers.groups) if shared_only else tiers.memory_index
        self._rounds = self._all_rounds()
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

    def run(self, group: int, positions: range, block_ids: list[int], time_ns: int) -> BlockRun:
        """Names blocks of the hit by the chunks in which they were found."""
        stored = self.stored_blocks[group]
        return stored_run(self._chain, self._groups[group], positions, block_ids, time_ns, stored)

    def _has_answered(self, task: Task, timeout: float) -> bool:
        if not task.wait(self.started + timeout - time.monotonic()):
            return False
        self.slowest_round_s = max(self.slowest_round_s, task.elapsed())
        self.error = self.error or _error_of(task)
        return True

    def _all_rounds(self) -> Iterator[_Round]:
        groups = self._groups
        self.full_attention_hit = groups.align_down(self._chain.tokens)
        yield from self._forward_rounds()
        self.full_attention_hit = min(self.full_attention_hit, self.longest_hit)
        if not groups.windowed:
            self.hit = self.full_attention_hit
            return
        yield from self._backward_rounds()
        for group in groups.windowed:
            self.stored_blocks[group.index] = self.hit // group.block_tokens
            if self.hit < self.full_attention_hit:
                last = self.full_attention_hit // group.block_tokens - 1
                self.first_missing.append((group.index, hash_at(self._chain, group, last)))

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
            tasks = [self._find_rest(group, len(hashes)) for group, hashes in unfinished.items()]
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
            first = stored[group.index]
            self._note_missing(group, first, group.chunk_start(first) + group.chunk_blocks)

    def _find_rest(self, group: Group, blocks: int) -> Task | None:
        rest = range(self.stored_blocks[group.index], blocks)
        if not self._asks_storage:
            return None
        return self._tiers.find_prefix(
            self._chain, group, rest, exact=self._exact, fresh=self._fresh
        )

    def _advance_in_memory(self, group: Group, hashes: list[bytes]) -> int:
        """Counts the next blocks as stored while they are in memory, and returns how many were."""
        start = end = self.stored_blocks[group.index]
        has, size = self._memory.has, group.chunk_blocks
        while (whole := group.chunk_start(end) + size) <= len(hashes):
            if not has(group.index, hashes[whole - 1]):
                break
            end = whole
        tails = range(min(whole - 1, len(hashes)), end, -1)
        end = next((tail for tail in tails if has(group.index, hashes[tail - 1])), end)
        self.stored_blocks[group.index] = end
        self.memory_hits += end - start
        return end - start

    def _backward_rounds(self) -> Iterator[_Round]:
        """Tries the boundaries from the furthest back, and asks about each chunk only once."""
        windowed = self._groups.windowed
        found = self._groups.new_windowed_blocks()
        asked: dict[Group, set[int]] = {group: set() for group in windowed}
        untried, round_size = self._groups.boundaries(self.full_attention_hit), 1
        while untried:
            boundaries, untried = untried[:round_size], untried[round_size:]
            round_size *= _ROUND_GROWTH
            questions = []
            for group in windowed:
                last_blocks = _chunks_for(group, boundaries) - asked[group]
                asked[group] |= last_blocks
                questions.append(self._ask_both(group, sorted(last_blocks), found))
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
        self, group: Group, last_blocks: list[int], found: StoredBlocks[Group]
    ) -> tuple[list[int], Task | None]:
        """Adds the chunks that are in memory to `found`, and asks storage about the others.

        Returns the chunks that storage was asked about, in the order of the task's outcomes.
        """
        others, previous = [], -1
        for position in last_blocks:
            blocks = min(len(group.chunk_ending_at(position + 1)), position - previous)
            previous = position
            self.memory_lookups += blocks
            if self._memory.has(group.index, hash_at(self._chain, group, position)):
                found.add(group, [position])
                self.memory_hits += blocks
            else:
                others.append(position)
        # The round may run out of time, so the chunks of the longest hit are asked about first.
        # The exception is a window that reaches back to the prompt's start: any leading part of
        # that is a hit, so it is asked about in order.
        if group.needed_blocks(self.full_attention_hit).start > 0:
            others.reverse()
        if not self._asks_storage:
            return others, None
        return others, self._tiers.find_chunks(self._chain, group, others, self._fresh)

    def _note_missing(self, group: Group, first: int, end: int) -> None:
        # Past the prompt's last whole block there is no hash, and so nothing is missing.
        hashes = self._chain.of(group.block_tokens, first, end)
        self.first_missing += [(group.index, block) for block in hashes]


def _chunks_for(group: Group, boundaries: range) -> set[int]:
    """The last block of each chunk that a hit at any of these descending boundaries needs."""
    first = group.chunk_start(group.needed_blocks(boundaries[-1]).start)
    size, end = group.chunk_blocks, boundaries[0] // group.block_tokens
    tails = (boundary // group.block_tokens - 1 for boundary in boundaries)
    lasts = {*range(first + size - 1, end, size), *tails}
    # Where chunked local attention starts anew, a chunk would have no blocks.
    return {last for last in lasts if group.chunk_ending_at(last + 1)}


def _error_of(task: Task) -> str:
    late = "it took longer than lookup_timeout_ms" if task.count(Outcome.EXPIRED) else ""
    return task.error() or late
