"""Pins blocks, sends them to the workers to be saved, and unpins them.

A block goes through these steps:

1. `pin` takes a reference to it in vLLM's pool, so that it outlives a preemption or the request's
   end. A windowed group's block is pinned before it is computed, since vLLM frees it right after.
2. `start` puts it in a `Save` once it is computed for certain.
3. `on_copied` unpins it when every rank has copied it out of the KV cache.
4. `on_written` forgets the save when every rank has written it, or has failed to.

If the request stops between steps 1 and 2, `unpin_unsaved` unpins the block instead. `start` also
unpins a block whose hash another request is already saving.
"""

from __future__ import annotations

import bisect
import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.store import Use
from ucm_adapt.vllm.messages import BlockRun, Save
from ucm_adapt.vllm.planner.groups import Group, GroupKind
from ucm_adapt.vllm.planner.pool import NULL_BLOCK, BlockPool
from ucm_adapt.vllm.planner.request_state import PinnedBlocks, RequestState, RequestStatus

# A save that has been pending for this long is cancelled if a request needs its blocks.
CANCEL_AFTER_S = 0.25
# For each group, how many of the latest saved hashes `was_saved_recently` knows.
_RECENT_BLOCKS = 65_536


@dataclass
class _PendingSave:
    """A save that some rank has yet to finish."""

    save: Save
    # The request that uses the same blocks. It is None for a windowed group, whose blocks the
    # request lets go of as it runs.
    request: RequestState | None
    preemptions: int  # the request's count when the save began; after another, it has new blocks
    started: float
    ranks_copying: int
    ranks_writing: int
    stored_blocks: int  # how many leading blocks every rank so far has stored
    is_cancelled: bool = False

    @property
    def pins_unused_blocks(self) -> bool:
        """Whether this save's pins are what keeps its blocks from the free list."""
        request = self.request
        is_in_use = (
            request is not None
            and request.status is RequestStatus.RUNNING
            and request.preemptions == self.preemptions
        )
        return self.ranks_copying > 0 and not is_in_use


class Saves:
    """The owner of each request's `SaveState`, and of every pin that is taken for a save."""

    def __init__(
        self, pool: BlockPool, ranks: int, speculates: bool, metrics: Metrics | None = None
    ) -> None:
        self.dropped_blocks = 0
        self.is_failing = False  # whether storage lost some of the last save that was not cancelled
        self._metrics = Metrics() if metrics is None else metrics
        self._pool = pool
        self._ranks = ranks
        self._speculates = speculates
        self._pins_left = pool.size() // 2  # saves may pin at most half of the pool
        self._save_ids = itertools.count()
        self._pending: dict[int, _PendingSave] = {}  # by save id
        # For each group, the hashes that are being saved, and those that were saved last.
        self._in_flight: dict[int, set[bytes]] = defaultdict(set)
        self._recent: dict[int, OrderedDict[bytes, None]] = defaultdict(OrderedDict)
        # These two go in the next plan.
        self._planned: list[Save] = []
        self._cancelled: list[int] = []
        self._warn = ThrottledWarning()

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    @property
    def pins_unused_blocks(self) -> bool:
        """Whether the pool would get blocks back if some pending save ended."""
        return any(pending.pins_unused_blocks for pending in self._pending.values())

    def was_saved_recently(self, group: int, block: bytes) -> bool:
        return block in self._recent[group]

    def pins(self, requests: Iterable[RequestState]) -> list[int]:
        """A block id for every pin. `requests` has to include all that can have pinned blocks."""
        copying = [each.save.run.block_ids for each in self._pending.values() if each.ranks_copying]
        unsaved = [pinned.block_ids for request in requests for pinned in request.save.pinned]
        return list(itertools.chain(*copying, *unsaved))

    # Which block a request saves next.

    def skip_stored(self, request: RequestState, stored_blocks: Sequence[int], hit: int) -> None:
        """Takes in a lookup's result, so that the request saves only what is not stored yet."""
        request.save.next_block = list(stored_blocks)
        request.save.windows.add_hit(hit)

    def skip_to(self, request: RequestState, group: int, position: int) -> None:
        """The group's blocks before this position must not be saved."""
        request.save.next_block[group] = max(request.save.next_block[group], position)

    def rewind_to(self, request: RequestState, group: int, position: int) -> None:
        """The group's blocks from this position on may not be stored, so they are saved again."""
        request.save.next_block[group] = min(request.save.next_block[group], position)

    # Steps 1 and 2.

    def pin(self, request: RequestState, group: Group, tokens: int, last_chance: bool) -> None:
        """Pins the group's unsaved blocks up to `tokens`.

        Blocks for which no pin is left wait for a later call, or at `last_chance` are dropped.
        """
        first, end = request.save.next_block[group.index], tokens // group.block_tokens
        if first >= end:
            return
        block_ids = self._pool.table(request.id, group.index, first, end)
        positions, allowed = list(range(first, first + len(block_ids))), self._pins_left
        if group.kind is not GroupKind.FULL_ATTENTION:
            is_valid = [
                self._is_valid(request, group, position, block_id)
                for position, block_id in zip(positions, block_ids, strict=True)
            ]
            positions = list(itertools.compress(positions, is_valid))
            block_ids = list(itertools.compress(block_ids, is_valid))
            # vLLM would have freed these blocks, so our pins can be the reason why the request is
            # preempted. After the second time, it takes no such pins until its end.
            if request.preemptions > 1 and not last_chance:
                allowed = 0
        left_out = positions[allowed:]
        request.save.next_block[group.index] = left_out[0] if left_out else end
        if block_ids := block_ids[:allowed]:
            self._pin(request, PinnedBlocks(group, positions[:allowed], block_ids))
        if last_chance and left_out:
            self._drop(request, group, len(left_out))

    def pin_checkpoint(
        self, request: RequestState, group: Group, position: int, block_id: int
    ) -> None:
        """Pins a state that is outside the block table, or drops it: vLLM frees it in this step."""
        if self._pins_left:
            self._pin(request, PinnedBlocks(group, [position], [block_id]))
        else:
            self._drop(request, group, 1)

    def start(self, request: RequestState, tokens: int) -> None:
        """Saves the request's pinned blocks up to `tokens`, which are computed for certain."""
        pinned, request.save.pinned = request.save.pinned, []
        for group, positions, ids in pinned:
            ready = bisect.bisect_left(positions, tokens // group.block_tokens)
            if ready:
                self._start(request, PinnedBlocks(group, positions[:ready], ids[:ready]))
            if ready < len(positions):
                request.save.pinned.append(PinnedBlocks(group, positions[ready:], ids[ready:]))

    def unpin_unsaved(self, request: RequestState) -> None:
        """The request has stopped, so its pinned blocks will never be computed for certain."""
        while request.save.pinned:
            self._unpin(request.save.pinned.pop().block_ids)

    def take(self) -> tuple[list[Save], list[int]]:
        """The saves to start and the ids of the saves to cancel, since the last call."""
        taken = self._planned, self._cancelled
        self._planned, self._cancelled = [], []
        return taken

    # Steps 3 and 4.

    def on_copied(self, save_id: int) -> None:
        """One rank no longer reads the save's blocks in the KV cache."""
        pending = self._pending[save_id]
        pending.ranks_copying -= 1
        if pending.ranks_copying == 0:
            self._unpin(pending.save.run.block_ids)

    def on_written(self, save_id: int, stored: int) -> None:
        """One rank has stored the save's first `stored` blocks. It has reported the copy before."""
        pending = self._pending[save_id]
        pending.ranks_writing -= 1
        pending.stored_blocks = min(pending.stored_blocks, stored)
        if pending.ranks_writing > 0:
            return
        del self._pending[save_id]
        run = pending.save.run
        if not pending.is_cancelled:
            self.is_failing = pending.stored_blocks < len(run.hashes)
            if self.is_failing and pending.request is not None:
                first_lost = pending.request.save.first_lost_block
                position = run.use.depth + pending.stored_blocks
                first_lost[run.group] = min(first_lost.get(run.group, position), position)
        self._in_flight[run.group].difference_update(run.hashes)
        recent = self._recent[run.group]
        recent.update(dict.fromkeys(run.hashes[: pending.stored_blocks]))
        while len(recent) > _RECENT_BLOCKS:
            recent.popitem(last=False)

    # A cancelled save keeps its pins until the workers report that they no longer copy it.

    def cancel_slow(self) -> None:
        """vLLM is short of blocks, so this cancels the slow saves that keep some from it."""
        started_by = time.monotonic() - CANCEL_AFTER_S
        for pending in self._pending.values():
            if pending.pins_unused_blocks and pending.started <= started_by:
                self._cancel(pending)

    def cancel_all(self) -> None:
        for pending in self._pending.values():
            self._cancel(pending)

    def _is_valid(self, request: RequestState, group: Group, position: int, block_id: int) -> bool:
        """Whether a windowed group's block has, or is about to have, the data of its position."""
        if block_id == NULL_BLOCK:
            return False
        if group.kind is GroupKind.SLIDING_WINDOW:
            return True
        # A state block gets the state at which a step ends, which need not be the block's end. A
        # step ends at every token only in decoding without speculation. For any other block, we
        # go by whether vLLM itself has cached it as the state at that end.
        end = (position + 1) * group.block_tokens
        is_decoded = end >= request.prefill_tokens and not self._speculates
        return is_decoded or self._pool.is_cached(block_id, end)

    def _start(self, request: RequestState, pinned: PinnedBlocks) -> None:
        group, positions, block_ids = pinned
        state, chain, first, end = request.save, request.chain, positions[0], positions[-1] + 1
        state.windows.add(group, positions)
        state.first_saved_token = min(state.first_saved_token, first * group.block_tokens)
        chain.extend(request.inputs.tokens, end * group.block_tokens // chain.unit)
        hashes = chain.of(group.block_tokens, first, end)
        if len(hashes) > len(positions):  # a windowed group's positions can have gaps
            hashes = [hashes[position - first] for position in positions]

        # Another request with the same prefix may be saving some of these blocks already.
        in_flight = self._in_flight[group.index]
        if not in_flight.isdisjoint(hashes):
            id_by_hash = dict(zip(hashes, block_ids, strict=True))
            self._unpin([id_by_hash.pop(block) for block in in_flight.intersection(hashes)])
            if not id_by_hash:
                return
            hashes, block_ids = list(id_by_hash), list(id_by_hash.values())
        in_flight.update(hashes)

        run = BlockRun(group.index, hashes, block_ids, Use(request.used_at_ns, first))
        save = Save(next(self._save_ids), run, request.lora_key)
        self._pending[save.id] = _PendingSave(
            save,
            request=request if group.kind is GroupKind.FULL_ATTENTION else None,
            preemptions=request.preemptions,
            started=time.monotonic(),
            ranks_copying=self._ranks,
            ranks_writing=self._ranks,
            stored_blocks=len(hashes),
        )
        self._planned.append(save)

    def _pin(self, request: RequestState, pinned: PinnedBlocks) -> None:
        self._pool.pin(pinned.block_ids)
        self._pins_left -= len(pinned.block_ids)
        request.save.pinned.append(pinned)

    def _unpin(self, block_ids: list[int]) -> None:
        self._pool.unpin(block_ids)
        self._pins_left += len(block_ids)

    def _drop(self, request: RequestState, group: Group, blocks: int) -> None:
        request.save.has_dropped_blocks = True
        self.dropped_blocks += blocks
        self._metrics.add(catalogue.DROPPED_BLOCKS, blocks * len(group.shards))
        self._warn(
            f"dropped {blocks} blocks ({self.dropped_blocks} so far), "
            "since saves already hold half of the KV cache"
        )

    def _cancel(self, pending: _PendingSave) -> None:
        if not pending.is_cancelled:
            pending.is_cancelled = True
            self._cancelled.append(pending.save.id)
