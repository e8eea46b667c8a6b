"""Makes sure that the blocks which a request saves do not lack the ones before them.

A lookup takes a block in the workers' memory for stored, though its file may have been pruned,
evicted or expired since. So a request that has new blocks to save asks storage about its head as
well, once. Nothing waits for the answer: if it comes too late, it serves the next such request.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict

from ucm_adapt.store import Outcome
from ucm_adapt.vllm.planner.groups import Group, Keeps
from ucm_adapt.vllm.planner.lookup import Shelves
from ucm_adapt.vllm.planner.request_state import HeadCheck, Tracked

# Of a longer head, we ask about its two ends and about this many blocks between them. Files are
# removed from a chain's end, and a hole elsewhere is found as the sample moves from check to check.
SAMPLED_BLOCKS = 32
_REMEMBERED_CHECKS = 256


class Heads:
    def __init__(self, shelves: Shelves) -> None:
        self._shelves = shelves
        self._turns = itertools.count()
        self._checks: OrderedDict[tuple[int, bytes], HeadCheck] = OrderedDict()  # by last block

    def arrive(self, request: Tracked) -> None:
        """Find out how much of the request a lookup has taken for stored without asking storage."""
        if self._shelves.has_memory_tier and self._shelves.has_storage:
            heads = ((each, self._tokens_in_memory(request, each)) for each in self._shelves.groups)
            request.unchecked_heads = {group: tokens for group, tokens in heads if tokens}
            self.check(request, len(request.inputs.tokens))

    def check(self, request: Tracked, tokens: int) -> None:
        """Ask about the request's head, if it has a block to save once it has so many tokens."""
        heads, span = request.unchecked_heads, self._shelves.groups.span
        if heads and min(tokens, request.inputs.exact) // span * span > max(heads.values()):
            checks = (self._check(request, group, head) for group, head in heads.items())
            request.head_checks = [check for check in checks if check is not None]
            request.unchecked_heads = {}

    def mend(self, request: Tracked, is_first_step: bool = False) -> bool:
        """Have a running request save again what storage has lost. Returns whether there is any."""
        if not request.head_checks:
            return False
        has_lost = False
        for check in [each for each in request.head_checks if each.task.wait(0)]:
            request.head_checks.remove(check)
            self._checks.pop(check.key, None)
            group, first = check.group, _first_in_doubt(check)
            # After the first step, a block may no longer have the state that its position says.
            if first is not None and (is_first_step or group.keeps is not Keeps.STATE):
                # The request was given nothing from before its window.
                request.save_again(group.index, max(first, group.needed(request.given or 0).start))
                has_lost = True
        return has_lost

    def _tokens_in_memory(self, request: Tracked, group: Group) -> int:
        """Where the last of the request's blocks in the workers' memory ends."""
        size, has = group.block_tokens, self._shelves.residents.has
        hashes = request.chain.of(size, 0, request.chain.tokens // size)
        ends = range(len(hashes), 0, -1)
        return next((end for end in ends if has(group.index, hashes[end - 1])), 0) * size

    def _check(self, request: Tracked, group: Group, tokens: int) -> HeadCheck | None:
        """None where there is only memory."""
        chain, blocks = request.chain, group.needed(tokens)
        hashes = chain.of(group.block_tokens, 0, blocks.stop)
        key = group.index, hashes[-1]
        earlier = self._checks.get(key)
        if earlier and not (earlier.task.wait(0) and _first_in_doubt(earlier) is None):
            return earlier
        stride = -(-len(blocks) // SAMPLED_BLOCKS)
        sample = sorted({blocks[0], *blocks[next(self._turns) % stride :: stride], blocks[-1]})
        task = self._shelves.look_up(chain.namespace, group, [hashes[i] for i in sample], True)
        if task is None:
            return None
        self._checks[key] = check = HeadCheck(group, key, sample, task)
        if len(self._checks) > _REMEMBERED_CHECKS:
            self._checks.popitem(last=False)
        return check


def _first_in_doubt(check: HeadCheck) -> int | None:
    """None if nothing is missing, or if storage could not say."""
    found = check.task.prefix()
    if found == len(check.sample) or check.task.outcomes()[found] is not Outcome.MISSING:
        return None
    return check.sample[found - 1] + 1 if found else check.sample[0]
