"""Saves a request's prefix again if storage has lost it.

A lookup takes a block in the workers' memory to be stored, though its file may since have been
pruned, evicted or expired. Blocks that are saved after such a gap could never hit on another
server. So a request that has new blocks to save also asks storage about its prefix, once. So does
one whose prefix went only to memory because storage was behind. Nothing waits for the answer: one
that comes too late is used by the next request with that prefix.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from typing import NamedTuple

from ucm_adapt.store import Outcome, Task
from ucm_adapt.vllm.planner.chains import hash_at
from ucm_adapt.vllm.planner.groups import Group, GroupKind
from ucm_adapt.vllm.planner.request_state import RequestState
from ucm_adapt.vllm.planner.save.saves import Saves
from ucm_adapt.vllm.planner.search.tiers import Tiers

# Of a long prefix, a check asks about both ends and about this many chunks between them. Eviction
# takes files from a prefix's end. A gap elsewhere is found as the sample shifts with each check.
SAMPLED_CHUNKS = 32
_REMEMBERED_CHECKS = 256


class _Check(NamedTuple):
    """A lookup, in storage alone, of a sample of one group's prefix."""

    group: Group
    key: tuple[int, bytes]  # the group's index, and the hash of the prefix's last block
    first: int  # the position of the first block that a hit on the prefix needs
    sample: list[int]  # the position of the last block of each chunk that was asked about
    task: Task

    def first_lost(self) -> int | None:
        """The first position that may be lost. None if none is, or if storage could not say."""
        found = self.task.prefix()
        if found == len(self.sample) or self.task.outcomes()[found] is not Outcome.MISSING:
            return None
        return self.sample[found - 1] + 1 if found else self.first


class PrefixRepair:
    """Checks the prefixes that were found in memory, and rewinds saves to what storage lacks."""

    def __init__(self, tiers: Tiers, saves: Saves) -> None:
        self._tiers = tiers
        self._saves = saves
        self._sample_shifts = itertools.count()
        self._checks: OrderedDict[tuple[int, bytes], _Check] = OrderedDict()  # by their keys
        # By request id: each group's tokens in memory, until storage is asked about them, and then
        # the checks that storage has yet to answer.
        self._unchecked: dict[str, dict[Group, int]] = {}
        self._unanswered: dict[str, list[_Check]] = {}

    def add(self, request: RequestState) -> None:
        """Notes how much of a new request is in memory, and so was not looked up in storage."""
        if not (self._tiers.has_memory_tier and self._tiers.has_storage):
            return
        in_memory = {group: self._tokens_in_memory(request, group) for group in self._tiers.groups}
        if prefixes := {group: tokens for group, tokens in in_memory.items() if tokens}:
            self._unchecked[request.id] = prefixes
            self._start_checks_when_due(request, len(request.inputs.tokens))

    def remove(self, request: RequestState) -> None:
        self._unchecked.pop(request.id, None)
        self._unanswered.pop(request.id, None)

    def on_step(self, request: RequestState, end: int, is_first_step: bool) -> bool:
        """A step takes the request to token `end`.

        Returns whether storage has lost blocks that the request must save again.
        """
        if request.id in self._unchecked:
            self._start_checks_when_due(request, end)
        return request.id in self._unanswered and self.repair(request, is_first_step)

    def repair(self, request: RequestState, is_first_step: bool = False) -> bool:
        """Has a running request save again what storage has lost. Returns whether it lost any."""
        if not (checks := self._unanswered.get(request.id)):
            return False
        has_lost = False
        for check in [each for each in checks if each.task.wait(0)]:
            checks.remove(check)
            self._checks.pop(check.key, None)
            group, first_lost = check.group, check.first_lost()
            # After its first step, the request may have overwritten the state that it resumed from.
            if first_lost is not None and (is_first_step or group.kind is not GroupKind.RECURRENT):
                # The request has no blocks from before the window that it resumed with.
                first_held = group.needed_blocks(request.cached_tokens).start
                self._saves.rewind_to(request, group.index, max(first_lost, first_held))
                has_lost = True
        return has_lost

    def _start_checks_when_due(self, request: RequestState, tokens: int) -> None:
        """Asks storage about the prefix, if `tokens` add a block to save or it went unwritten."""
        prefixes = self._unchecked[request.id]
        savable = self._tiers.groups.align_down(min(tokens, request.inputs.save_limit))
        is_unwritten = any(self._is_unwritten(request, *prefix) for prefix in prefixes.items())
        if is_unwritten or savable > max(prefixes.values()):
            del self._unchecked[request.id]
            checks = (self._start_check(request, group, end) for group, end in prefixes.items())
            self._unanswered[request.id] = [check for check in checks if check is not None]

    def _is_unwritten(self, request: RequestState, group: Group, tokens: int) -> bool:
        last_chunk = hash_at(request.chain, group, tokens // group.block_tokens - 1)
        return self._saves.is_only_in_memory(group.index, last_chunk)

    def _tokens_in_memory(self, request: RequestState, group: Group) -> int:
        """Where the last of the request's chunks that is in the workers' memory ends."""
        size = math.lcm(group.block_tokens, request.chain.unit)
        in_memory = self._tiers.memory_index.has
        hashes = request.chain.of(size, 0, request.chain.tokens // size)
        for blocks in range(len(hashes), 0, -1):
            if in_memory(group.index, hashes[blocks - 1]):
                return blocks * size
        return 0

    def _start_check(self, request: RequestState, group: Group, tokens: int) -> _Check | None:
        chain, positions = request.chain, group.needed_chunks(tokens)
        key = group.index, hash_at(chain, group, positions[-1])
        # An earlier check of this prefix is used if it still runs, or has found something lost.
        earlier = self._checks.get(key)
        if earlier and (not earlier.task.wait(0) or earlier.first_lost() is not None):
            return earlier
        stride = -(-len(positions) // SAMPLED_CHUNKS)
        shift = next(self._sample_shifts) % stride
        sample = sorted({positions[0], *positions[shift::stride], positions[-1]})
        task = self._tiers.find_chunks(chain, group, sample, prefix=True)
        if task is None:
            return None
        self._checks[key] = check = _Check(
            group, key, group.needed_blocks(tokens).start, sample, task
        )
        if len(self._checks) > _REMEMBERED_CHECKS:
            self._checks.popitem(last=False)
        return check
