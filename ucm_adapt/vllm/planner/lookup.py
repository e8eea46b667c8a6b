"""Finds the longest prefix of a request for which every cache group has what it needs."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence

from ucm_adapt.keys import Chain
from ucm_adapt.store import Outcome, Partition, Store, Task
from ucm_adapt.vllm.planner.groups import Group, Groups
from ucm_adapt.vllm.planner.memory_index import Residents

# Each round of the reverse lookup tries this many times as many boundaries as the one before.
_WIDENING = 16


class Shelves:
    """Where blocks can be: in the workers' memory, or in files, unless `store` is None."""

    def __init__(self, store: Store | None, groups: Groups, has_memory_tier: bool = True) -> None:
        self.groups = groups
        self.has_memory_tier = has_memory_tier
        self.has_storage = store is not None
        self.residents = Residents(groups)
        self._store = store

    def look_up(
        self, namespace: bytes, group: Group, hashes: list[bytes], prefix: bool, fresh: bool = False
    ) -> Task | None:
        if self._store is None or not hashes:
            return None
        shards = sorted({shard for _, shard in group.shards})
        partitions = [Partition(namespace, group.index, shard) for shard in shards]
        return self._store.lookup(partitions, hashes, prefix=prefix, fresh=fresh)


class Search:
    """Runs in rounds of lookups. The results stand once `finish` has said yes.

    A round that is late or fails keeps what it has found, and the hit is the longest within that.
    """

    def __init__(
        self,
        shelves: Shelves,
        chain: Chain,
        tokens: int,
        *,
        fresh: bool = False,
        shared_only: bool = False,
        known: Sequence[int] = (),
    ) -> None:
        """The chain has been extended as far as the request's `tokens` allow.

        `fresh` is as for `Store.lookup`. With `shared_only`, only what other servers can see
        counts. `known` is the `stored` of a search that this one goes on from.
        """
        self.hit = 0  # in tokens
        self.reach = 0  # where the hit would end if no group were fleeting
        self.stored = [0 for _ in shelves.groups]  # for each group, the blocks that need no save
        self.in_memory = list(self.stored)  # and the leading ones that need no read
        self.missed: list[tuple[int, bytes]] = []  # the blocks that a longer hit would need first
        self.problem = ""
        self.slowest = 0.0  # in seconds
        self.asked_of_memory = self.found_in_memory = 0  # in blocks
        self.tries_memory = shelves.has_memory_tier and not (known or shared_only)
        self.started = time.monotonic()
        self._shelves = shelves
        self._chain = chain
        self._fresh = fresh
        self._asks_storage = True
        self._known = known
        self._residents = Residents(shelves.groups) if shared_only else shelves.residents
        self._rounds = self._search(tokens)
        self._tasks = next(self._rounds, None)

    def finish(self, patience: float = 0) -> bool:
        """Go as far as the answers allow. `patience` counts from the search's start."""
        while self._tasks is not None:
            for task in self._tasks:
                if task is not None and not self._answered(task, patience):
                    return False
            self._tasks = next(self._rounds, None)
        return True

    def cancel(self) -> None:
        for task in filter(None, self._tasks or ()):
            task.cancel()

    def _answered(self, task: Task, patience: float) -> bool:
        if not task.wait(self.started + patience - time.monotonic()):
            return False
        self.slowest = max(self.slowest, task.elapsed())
        self.problem = self.problem or _problem(task)
        return True

    def _search(self, tokens: int) -> Iterator[list[Task | None]]:
        groups = self._shelves.groups
        self.reach = self._chain.tokens // groups.span * groups.span
        yield from self._forwards()
        if not groups.fleeting:
            self.hit = self.reach
            return
        # A state cannot be wound back to leave the engine a last token to compute.
        self.reach = min(self.reach, (tokens - 1) // groups.span * groups.span)
        yield from self._backwards()
        for group in groups.fleeting:
            self.stored[group.index] = self.hit // group.block_tokens
            if self.hit < self.reach:
                self._miss(group, self.reach // group.block_tokens - 1)

    def _forwards(self) -> Iterator[list[Task | None]]:
        """The lasting groups need every block from the first. Memory can fill gaps in the files."""
        groups, stored = self._shelves.groups, self.stored
        chains = {
            group: self._chain.of(group.block_tokens, 0, self.reach // group.block_tokens)
            for group in groups.lasting
        }
        for group, hashes in chains.items():
            self.in_memory[group.index] = self._run_on_in_memory(group, hashes)
            self.asked_of_memory += len(hashes)
            if self._known:
                stored[group.index] = max(stored[group.index], self._known[group.index])
        while chains:
            tasks = [
                self._look_up(g, chain[stored[g.index] :], True) for g, chain in chains.items()
            ]
            yield tasks
            for group, task in zip(list(chains), tasks, strict=True):
                stored[group.index] += task.prefix() if task else 0
                if not self._run_on_in_memory(group, chains[group]) or self.problem:
                    del chains[group]
            # Storage that is only slow is still asked for the window or state that ends the hit.
            if self.problem and not any(task and task.prefix() for task in tasks):
                self._asks_storage = False
        for group in groups.lasting:
            tokens = stored[group.index] * group.block_tokens
            self.reach = min(self.reach, tokens // groups.span * groups.span)
            self._miss(group, stored[group.index])

    def _run_on_in_memory(self, group: Group, hashes: list[bytes]) -> int:
        """Counts the next blocks as stored, for as long as they are there. Returns how many."""
        start = end = self.stored[group.index]
        while end < len(hashes) and self._residents.has(group.index, hashes[end]):
            end += 1
        self.stored[group.index] = end
        self.found_in_memory += end - start
        return end - start

    def _backwards(self) -> Iterator[list[Task | None]]:
        """The fleeting groups need only what lies just before the hit's end."""
        fleeting, span = self._shelves.groups.fleeting, self._shelves.groups.span
        present: dict[Group, set[int]] = {group: set() for group in fleeting}
        asked_from = {group: self.reach // group.block_tokens for group in fleeting}
        untried, width = range(self.reach, 0, -span), 1
        while untried:
            ends, untried, width = untried[:width], untried[width:], width * _WIDENING
            asks = []
            for group in fleeting:
                first = group.needed(ends[-1]).start
                asks.append(self._ask(group, range(first, asked_from[group]), present[group]))
                asked_from[group] = first
            yield [task for _, task in asks]
            for group, (asked, task) in zip(fleeting, asks, strict=True):
                if task is not None:
                    found = (outcome is Outcome.OK for outcome in task.outcomes())
                    present[group].update(itertools.compress(asked, found))
                    self._asks_storage &= not _problem(task)
            for end in ends:
                if all(present[group].issuperset(group.needed(end)[::-1]) for group in fleeting):
                    self.hit = end
                    return

    def _ask(self, group: Group, blocks: range, present: set[int]) -> tuple[list[int], Task | None]:
        """Add the blocks that are in memory to `present`, and look up the others."""
        hashes = self._chain.of(group.block_tokens, blocks.start, blocks.stop)
        others = {}
        for block, digest in zip(blocks, hashes, strict=True):
            if self._residents.has(group.index, digest):
                present.add(block)
            else:
                others[block] = digest
        self.asked_of_memory += len(hashes)
        self.found_in_memory += len(hashes) - len(others)
        # A round may be late, so the blocks of the longest hit come first. But of a window that
        # reaches back to the prompt's start, any leading part is a hit.
        if group.needed(self.reach).start > 0:
            others = dict(reversed(others.items()))
        return list(others), self._look_up(group, list(others.values()), False)

    def _look_up(self, group: Group, hashes: list[bytes], prefix: bool) -> Task | None:
        if not self._asks_storage:
            return None
        return self._shelves.look_up(self._chain.namespace, group, hashes, prefix, self._fresh)

    def _miss(self, group: Group, block: int) -> None:
        hashes = self._chain.of(group.block_tokens, block, block + 1)
        self.missed += [(group.index, digest) for digest in hashes]


def _problem(task: Task) -> str:
    late = "it took longer than lookup_timeout_ms" if task.count(Outcome.EXPIRED) else ""
    return task.error() or late
