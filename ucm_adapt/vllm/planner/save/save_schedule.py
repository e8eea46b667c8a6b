"""Decides in which steps a running request saves, and up to which token.

vLLM counts a token as computed as soon as it schedules it. The *committed* tokens leave out those
of the steps that are still running, and only committed tokens are ever saved.
"""

from __future__ import annotations

from collections.abc import Iterable

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.vllm.planner.groups import Group, GroupKind, Groups
from ucm_adapt.vllm.planner.inputs import Checkpoint
from ucm_adapt.vllm.planner.request_state import RequestState
from ucm_adapt.vllm.planner.save.save_pins import latest_state
from ucm_adapt.vllm.planner.save.saves import Saves

# Generated tokens are saved this many at a time, and when their request ends. No other request can
# ask for them sooner, and a save for each block would be most of our time in a decode step.
GENERATED_TOKENS_PER_SAVE = 256
# We look at a request only when it gets a new block, and vLLM can be a few steps ahead of us.
_SLACK_BLOCKS = 4


class SaveSchedule:
    """Saves a prompt's chunks as soon as it can, and generated ones in batches."""

    def __init__(self, saves: Saves, groups: Groups, lookahead: int) -> None:
        # The requests that have something to save soon. `on_step` has to be called for these in
        # every step, and for the others only in the steps in which they get new blocks.
        self.active_requests: set[str] = set()
        self._next_save_at: dict[str, int] = {}  # by request id, in committed tokens
        self._saves = saves
        self._groups = groups
        self._lookahead = lookahead
        self._tokens_per_save = min([GENERATED_TOKENS_PER_SAVE, *map(_lifetime, groups.windowed)])
        self._warn = ThrottledWarning()

    def activate(self, request: RequestState) -> None:
        """The request may have blocks to save, whether or not it gets new ones."""
        self.active_requests.add(request.id)

    def pin_checkpoints(
        self, request: RequestState, start: int, checkpoints: Iterable[Checkpoint]
    ) -> None:
        """Call this before `on_step`, in the step that starts at `start` and writes them."""
        for group_index, block_id, offset in checkpoints:
            group, tokens = self._groups[group_index], start + offset
            blocks, remainder = divmod(tokens, group.block_tokens)
            # We have no hash for a position inside a block.
            if not remainder and tokens <= request.inputs.save_limit:
                self._saves.pin_checkpoint(request, group, blocks - 1, block_id)
                self.activate(request)

    def on_step(self, request: RequestState, committed: int, start: int, end: int) -> None:
        """A step that computes the request's tokens from `start` to `end` has been scheduled."""
        is_due = committed >= self._next_save_at.get(request.id, 0)
        if not is_due and request.id not in self.active_requests:
            return
        if start + 1 < request.prefill_tokens:
            self._skip_stale_states(request, start, end)
        self._pin_and_save(request, committed, end, last_chance=False)
        self._next_save_at[request.id] = committed + self._tokens_per_save
        if self._has_unsaved_chunk(request, end):
            self.active_requests.add(request.id)
        else:
            self.active_requests.discard(request.id)

    def on_finished(self, request: RequestState, committed: int) -> None:
        """Saves all that is left, before vLLM frees the request's blocks."""
        self._saves.rewind_to_losses(request)  # a block is useless without those before it
        self._pin_and_save(request, committed, committed, last_chance=True)
        if self._groups.windowed and committed >= request.prefill_tokens:
            self._warn_if_it_cannot_hit(request, committed)

    def stop(self, request: RequestState) -> None:
        """The request no longer runs."""
        self._saves.unpin_unsaved(request)
        self.active_requests.discard(request.id)
        self._next_save_at.pop(request.id, None)

    def _skip_stale_states(self, request: RequestState, start: int, end: int) -> None:
        """Keeps us from saving a block that a prefill step enters in the middle and runs past.

        With blocks of 16, a step from token 24 to token 40 leaves the state of token 24 in the
        block that stands for token 32. Some releases put that block in their prefix cache anyway.
        """
        for group in self._groups.recurrent:
            position, remainder = divmod(start, group.block_tokens)
            if remainder and end > (position + 1) * group.block_tokens:
                self._saves.skip_to(request, group, position + 1)

    def _has_unsaved_chunk(self, request: RequestState, scheduled: int) -> bool:
        """Whether a chunk that has yet to be saved ends within the prompt, or in this step."""
        tokens = min(max(request.prefill_tokens, scheduled), request.inputs.save_limit)
        state = request.save
        return any(state.ends.between(g, state.next_block[g.index], tokens) for g in self._groups)

    def _pin_and_save(
        self, request: RequestState, committed: int, scheduled: int, last_chance: bool
    ) -> None:
        limit = request.inputs.save_limit
        # The cached tokens may belong to a load, or to another request's step, that has not ended.
        # They are in the KV cache for certain once the request has computed a token after them.
        if committed <= request.cached_tokens:
            savable = 0
        else:
            savable = min(min(committed, len(request.inputs.tokens)) - self._lookahead, limit)
        groups, ends = self._groups, request.save.ends
        prompt_end = groups.longest_hit(request.prompt_tokens, self._lookahead)
        ends.add_tail(min(prompt_end, groups.align_down(limit)))
        for group in groups.windowed:
            pinned_end = savable if last_chance else min(self._freed_soon(group, scheduled), limit)
            self._saves.pin(request, group, pinned_end, last_chance)
        if last_chance:
            ends.add_tail(groups.align_down(savable))
            for group in groups.recurrent:  # with speculation, only some blocks end with a state
                ends.add_tail(latest_state(request, group, savable) * group.block_tokens)
        self._saves.start(request, savable, last_chance)

    def _freed_soon(self, group: Group, scheduled: int) -> int:
        """Up to which token vLLM may free a windowed group's blocks before we next look."""
        if group.kind is GroupKind.RECURRENT:
            return scheduled
        next_look = scheduled + max(self._tokens_per_save, 0) + _SLACK_BLOCKS * group.block_tokens
        return min(max(group.skipped_tokens(next_look), 0), scheduled)

    def _warn_if_it_cannot_hit(self, request: RequestState, committed: int) -> None:
        """Warns if attention blocks were saved with no window or state at any boundary in them.

        That is how it shows when a new release of vLLM keeps its states where we do not see them.
        """
        state = request.save
        if state.has_dropped_blocks:  # that explains the gap, and has had a warning of its own
            return
        prompt = min(request.prefill_tokens, request.inputs.save_limit)
        first, end = state.first_saved_token, self._groups.longest_hit(prompt, self._lookahead)
        if first < end and state.windows.last_boundary(committed) <= first:
            self._warn(
                f"what request_id: {request.id} saved can never hit: tokens {first} "
                f"to {end} have no state or window saved at a block's end. If this goes on, "
                "run ucm-adapt doctor --trial, and report what it finds"
            )


def _lifetime(group: Group) -> int:
    """For how many generated tokens a windowed group's block can wait before vLLM frees it.

    That is the window's length less two blocks, to allow for where in a block the window starts
    and ends. It is negative for a recurrent group, which is therefore saved at every chance.
    """
    return group.least_window_tokens - 2 * group.block_tokens
