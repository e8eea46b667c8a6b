"""Decides in which steps a running request saves, and how far its tokens are sure to be there."""

from __future__ import annotations

from collections.abc import Iterable

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.vllm.planner.coverage import Coverage
from ucm_adapt.vllm.planner.groups import Groups
from ucm_adapt.vllm.planner.request_state import Checkpoint, Tracked
from ucm_adapt.vllm.planner.saves import Saves

# Generated tokens are saved this many at a time, and when their request ends. Nobody can ask
# for them sooner, and a save for each block would be most of our time in a step.
GENERATED_TOKENS_PER_SAVE = 256


class Pace:
    def __init__(self, saves: Saves, groups: Groups, lookahead: int) -> None:
        # The running requests that `step` has to hear of in every step, not only with new blocks.
        self.watched: set[str] = set()
        self._saves = saves
        self._groups = groups
        self._lookahead = lookahead
        self._warn = ThrottledWarning()
        # A fleeting group's blocks cannot wait for longer than the engine keeps them.
        far = 1 << 30
        kept = (far - group.skipped(far) - 2 * group.block_tokens for group in groups.fleeting)
        self._save_every = min([GENERATED_TOKENS_PER_SAVE, *kept])

    def hold_checkpoints(
        self, request: Tracked, start: int, checkpoints: Iterable[Checkpoint]
    ) -> None:
        """Call this before `step`, in the step that writes them."""
        for index, block_id, offset in checkpoints:
            group, tokens = self._groups[index], start + offset
            blocks, inside = divmod(tokens, group.block_tokens)
            if not inside and tokens <= request.inputs.exact:  # no key ends inside a block
                self._saves.hold_checkpoint(request, group, blocks - 1, block_id)
                self.watched.add(request.id)

    def step(self, request: Tracked, settled: int, start: int, end: int) -> None:
        if settled < request.next_save and request.id not in self.watched:
            return
        # A prefill step that starts inside a block and runs past it leaves an older state there,
        # which some releases cache all the same.
        for group in self._groups.states if start + 1 < request.prefill else ():
            block, inside = divmod(start, group.block_tokens)
            if inside and end > (block + 1) * group.block_tokens:
                request.saved[group.index] = max(request.saved[group.index], block + 1)
        self._save(request, settled, end, last_chance=False)
        request.next_save = settled + self._save_every
        prefill = min(request.prefill, request.inputs.exact) - self._lookahead
        behind = any(request.saved[g.index] < prefill // g.block_tokens for g in self._groups)
        (self.watched.add if behind or request.holds else self.watched.discard)(request.id)

    def finish(self, request: Tracked, settled: int) -> None:
        # Without the blocks that storage lost, those after them are no good. This is the one
        # retry, and only if storage has taken a save since.
        for group, block in () if self._saves.failing else request.lost_from.items():
            request.save_again(group, block)
        self._save(request, settled, settled, last_chance=True)
        if request.coverage is not None and settled >= request.prefill:
            self._warn_if_unreachable(request, request.coverage, settled)

    def _warn_if_unreachable(self, request: Tracked, coverage: Coverage, settled: int) -> None:
        """A hit needs every group at one boundary, so an engine that hides one wastes the rest."""
        prompt = min(request.prefill, request.inputs.exact)
        reach = self._groups.longest_hit(prompt, self._lookahead)
        if request.saved_from < reach and coverage.last_boundary(settled) <= request.saved_from:
            self._warn(
                f"what request_id: {request.id} saved can never hit: tokens {request.saved_from} "
                f"to {reach} have no state or window saved at a block's end. If this goes on, "
                "run ucm-adapt doctor --trial, and report what it finds"
            )

    def _save(self, request: Tracked, settled: int, scheduled: int, last_chance: bool) -> None:
        computed = min(settled, len(request.inputs.tokens)) - self._lookahead
        # Given tokens may belong to a step or a load that is yet to finish. They are in memory
        # for certain once the request has computed something on top of them.
        if request.given is None or settled <= request.given:
            computed = 0
        computed, scheduled = (min(each, request.inputs.exact) for each in (computed, scheduled))
        # A state is worth more than any one other block, so the fleeting groups come first.
        for group in self._groups.fleeting:
            self._saves.hold(request, group, computed if last_chance else scheduled, last_chance)
        for group in self._groups.lasting:
            self._saves.hold(request, group, computed, last_chance)
        self._saves.start(request, computed)
