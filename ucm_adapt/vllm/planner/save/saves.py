"""Sends chunks to the workers to be saved, and unpins their blocks.

A chunk goes through these steps:

1. `pin` keeps a windowed group's blocks from being freed before their chunk is complete.
2. `start` pins the chunk and puts it in a `Save`, once it is computed for certain.
3. `on_copied` unpins it when every rank has copied it out of the KV cache.
4. `on_written` forgets the save when every rank has written it, or has failed to.

If the request stops between steps 1 and 2, `unpin_unsaved` unpins the blocks instead. `start` also
unpins a chunk that another request is already saving. save_pins.py chooses the blocks to pin,
and save_prefixes.py the saves that are not written when storage is slower than prefill.
"""

from __future__ import annotations

import itertools
import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.store import Use
from ucm_adapt.vllm.messages import BlockRun, Save
from ucm_adapt.vllm.planner.chains import hash_at, owner_of
from ucm_adapt.vllm.planner.groups import Group, GroupKind
from ucm_adapt.vllm.planner.pool import BlockPool
from ucm_adapt.vllm.planner.rates.write_backlog import WriteBacklog
from ucm_adapt.vllm.planner.request_state import PinnedBlocks, RequestState, RequestStatus
from ucm_adapt.vllm.planner.save.save_pins import SavePins
from ucm_adapt.vllm.planner.save.save_prefixes import SavePrefixes
from ucm_adapt.vllm.planner.search.memory_index import MemoryIndex

# A save that has been pending for this long is cancelled if a request needs its blocks.
CANCEL_AFTER_S = 0.25
# For each group, how many of the latest saved hashes `was_saved_recently` knows.
_RECENT_CHUNKS = 65_536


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
    shards: int  # how many ranks have each block, for the metrics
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
    """The owner of each request's `SaveState`, with its `SavePins`."""

    def __init__(
        self,
        pool: BlockPool,
        ranks: int,
        speculates: bool,
        metrics: Metrics | None = None,
        backlog: WriteBacklog | None = None,
        memory: MemoryIndex | None = None,
    ) -> None:
        """`memory` is None if the workers have no memory tier."""
        metrics = Metrics() if metrics is None else metrics
        self.is_failing = False  # whether storage lost some of the last save that was not cancelled
        self._pins = SavePins(pool, speculates, metrics)
        self._prefixes = SavePrefixes(backlog or WriteBacklog(math.inf, 0), self._give_up, metrics)
        self._metrics = metrics
        self._memory = memory
        self._ranks = ranks
        self._save_ids = itertools.count()
        self._pending: dict[int, _PendingSave] = {}  # by save id
        # For each group, the id of the save that has each hash, and the hashes saved last.
        self._in_flight: dict[int, dict[bytes, int]] = defaultdict(dict)
        self._recent: dict[int, OrderedDict[bytes, None]] = defaultdict(OrderedDict)
        # The same for the latest that went only to the memory tiers.
        self._unwritten: dict[int, OrderedDict[bytes, None]] = defaultdict(OrderedDict)
        # These two go in the next plan.
        self._planned: list[Save] = []
        self._cancelled: list[int] = []

    @property
    def dropped_blocks(self) -> int:
        """How many blocks were not saved for lack of pins."""
        return self._pins.dropped_blocks

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    @property
    def pins_unused_blocks(self) -> bool:
        """Whether the pool would get blocks back if some pending save ended."""
        return any(pending.pins_unused_blocks for pending in self._pending.values())

    def was_saved_recently(self, group: int, block: bytes) -> bool:
        return block in self._recent[group]

    def is_only_in_memory(self, group: int, block: bytes) -> bool:
        return block in self._unwritten[group]

    def pins(self, requests: Iterable[RequestState]) -> list[int]:
        """A block id for every pin. `requests` has to include all that can have pinned blocks."""
        copying = [each.save.run.block_ids for each in self._pending.values() if each.ranks_copying]
        unsaved = [
            ahead.block_ids.values()
            for request in requests
            for ahead in request.save.pinned.values()
        ]
        return list(itertools.chain(*copying, *unsaved))

    # Which block a request saves next.

    def skip_stored(self, request: RequestState, stored_blocks: Sequence[int], hit: int) -> None:
        """Takes in a lookup's result, so that the request saves only what is not stored yet."""
        request.save.next_block = list(stored_blocks)
        request.save.windows.add_hit(hit)
        request.save.has_gap = False

    def add_tail(self, request: RequestState, tokens: int) -> None:
        """Has the request save whatever a hit that ends at `tokens` still lacks."""
        request.save.ends.add_tail(tokens)

    def skip_to(self, request: RequestState, group: Group, position: int) -> None:
        """A recurrent group's blocks before this position must not be pinned any more."""
        ahead = request.save.pinned[group]
        ahead.next_position = max(ahead.next_position, position)

    def rewind_to(self, request: RequestState, group: int, position: int) -> None:
        """The group's blocks from this position on may not be stored, so they are saved again."""
        request.save.next_block[group] = min(request.save.next_block[group], position)

    def rewind_to_losses(self, request: RequestState) -> None:
        """Has what storage lost saved once more, if storage now takes whole saves in time."""
        if not (self.is_failing or self._prefixes.is_behind):
            request.save.has_gap = False
            for group, position in request.save.first_lost_block.items():
                self.rewind_to(request, group, position)

    # Steps 1 and 2.

    def pin(self, request: RequestState, group: Group, tokens: int, last_chance: bool) -> None:
        """Pins a windowed group's blocks up to `tokens`, which need not be computed yet."""
        self._pins.pin_ahead(request, group, tokens, last_chance)

    def pin_checkpoint(
        self, request: RequestState, group: Group, position: int, block_id: int
    ) -> None:
        """Pins a state that is outside the block table."""
        self._pins.pin_checkpoint(request, group, position, block_id)

    def start(self, request: RequestState, tokens: int, last_chance: bool = False) -> None:
        """Saves the request's chunks that end within `tokens`, which are computed for certain."""
        groups = request.save.ends.groups
        # The windowed groups come first when pins are short, since every hit needs them.
        for group in (*groups.windowed, *groups.full_attention):
            self._start(request, group, tokens, last_chance)

    def unpin_unsaved(self, request: RequestState) -> None:
        """The request has stopped, so its pinned blocks will never be computed for certain."""
        self._pins.unpin_ahead(request)

    def leave_namespace(self) -> None:
        """Withdraws the saves that have not been sent, and forgets which hashes were saved.

        The next plan is for another namespace, and a hash is the same in every namespace. So the KV
        of the old weights would hit there.
        """
        for save in self._planned:
            self._pending[save.id].is_cancelled = True
            for _ in range(self._ranks):
                self.on_copied(save.id)
                self.on_written(save.id, 0)
        self._planned.clear()
        self._cancelled = [save_id for save_id in self._cancelled if save_id in self._pending]
        self._in_flight.clear()
        self._recent.clear()
        self._unwritten.clear()

    def take(self) -> tuple[list[Save], list[int]]:
        """The saves to start and the ids of the saves to cancel, since the last call."""
        self._prefixes.trim()
        taken = self._planned, self._cancelled
        self._planned, self._cancelled = [], []
        return taken

    # Steps 3 and 4.

    def on_copied(self, save_id: int) -> None:
        """One rank no longer reads the save's blocks in the KV cache."""
        pending = self._pending[save_id]
        pending.ranks_copying -= 1
        if pending.ranks_copying == 0:
            self._pins.unpin(pending.save.run.block_ids)

    def on_written(self, save_id: int, stored: int) -> None:
        """One rank has stored the save's first `stored` blocks. It has reported the copy before."""
        pending = self._pending[save_id]
        pending.ranks_writing -= 1
        pending.stored_blocks = min(pending.stored_blocks, stored)
        if pending.ranks_writing > 0:
            return
        del self._pending[save_id]
        run = pending.save.run
        ends = itertools.accumulate(map(len, run.spans))
        stored_chunks = sum(end <= pending.stored_blocks for end in ends)
        if not pending.save.is_for_memory:
            self._prefixes.on_ended(pending.save, pending.stored_blocks)
        if not (pending.is_cancelled or pending.save.is_for_memory):
            self.is_failing = stored_chunks < len(run.hashes)
            if self.is_failing and pending.request is not None:
                first_lost = pending.request.save.first_lost_block
                position = run.spans[stored_chunks].start
                first_lost[run.group] = min(first_lost.get(run.group, position), position)
        in_flight = self._in_flight[run.group]
        for name in run.hashes:
            if in_flight.get(name) == save_id:
                del in_flight[name]
        names = run.hashes[:stored_chunks]
        if pending.save.is_for_memory:
            _remember(self._unwritten[run.group], names)
        else:
            _remember(self._recent[run.group], names)
            for name in names:
                self._unwritten[run.group].pop(name, None)

    # A cancelled save keeps its pins until the workers report that they no longer copy it.

    def cancel_slow(self) -> None:
        """vLLM is short of blocks, so this cancels the slow saves that keep some from it."""
        started_by = time.monotonic() - CANCEL_AFTER_S
        for save_id, pending in self._pending.items():
            if pending.pins_unused_blocks and pending.started <= started_by:
                self._prefixes.give_up(save_id)

    def cancel_all(self) -> None:
        for save_id in self._pending:
            self._cancel(save_id)

    def _start(self, request: RequestState, group: Group, tokens: int, last_chance: bool) -> None:
        already_saved = request.save.next_block[group.index]
        if not (chunks := self._pins.take_chunks(request, group, tokens, last_chance)):
            return
        state, chain, size = request.save, request.chain, group.block_tokens
        state.windows.add(group, (chunk.positions[-1] for chunk in chunks))
        first_new = max(chunks[0].positions.start, already_saved) * size
        state.first_saved_token = min(state.first_saved_token, first_new)
        chain.extend(request.inputs.tokens, chunks[-1].positions.stop * size // chain.unit)
        in_flight = self._in_flight[group.index]
        batch: dict[bytes, PinnedBlocks] = {}
        batch_end = 0
        for chunk in chunks:
            name = hash_at(chain, group, chunk.positions[-1])
            # Another request with the same prefix may be saving it.
            if name in in_flight and self._prefixes.rely_on(request, in_flight[name]):
                self._pins.unpin(chunk.block_ids)
                continue
            # A tail shares blocks with the next chunk, and a save must not have a block twice.
            if chunk.positions.start < batch_end:
                self._plan(request, group, batch)
                batch = {}
            batch[name], batch_end = chunk, chunk.positions.stop
        if batch:
            self._plan(request, group, batch)

    def _plan(self, request: RequestState, group: Group, chunks: dict[bytes, PinnedBlocks]) -> None:
        is_written = self._prefixes.admits(request, group, _blocks_of(chunks))
        if not is_written and not (chunks := self._leave_out(request, group, chunks)):
            return
        spans = [chunk.positions for chunk in chunks.values()]
        block_ids = [block_id for chunk in chunks.values() for block_id in chunk.block_ids]
        use = Use(request.used_at_ns, spans[0].start)
        run = BlockRun(group.index, list(chunks), block_ids, use, spans, owner_of(request.chain))
        save = Save(next(self._save_ids), run, request.lora_key, is_for_memory=not is_written)
        self._in_flight[group.index].update(dict.fromkeys(chunks, save.id))
        if is_written:
            self._prefixes.add(request, group, save)
        self._pending[save.id] = _PendingSave(
            save,
            request=request if group.kind is GroupKind.FULL_ATTENTION else None,
            preemptions=request.preemptions,
            started=time.monotonic(),
            ranks_copying=self._ranks,
            ranks_writing=self._ranks,
            stored_blocks=len(block_ids),
            shards=len(group.shards),
        )
        self._planned.append(save)

    def _leave_out(
        self, request: RequestState, group: Group, chunks: dict[bytes, PinnedBlocks]
    ) -> dict[bytes, PinnedBlocks]:
        """Storage does not get these chunks. Returns those that the memory tier still should."""
        memory = self._memory
        new = {n: c for n, c in chunks.items() if not (memory and memory.has(group.index, n))}
        first = next(iter(chunks.values())).positions.start
        self._prefixes.leave_out(request, group, first, _blocks_of(new))
        kept = new if memory else {}
        for name, chunk in chunks.items():
            if name not in kept:
                self._pins.unpin(chunk.block_ids)
        return kept

    def _give_up(self, save_id: int) -> None:
        """Storage does not get this save. If it has yet to be sent, the memory tier still can."""
        pending = self._pending[save_id]
        if self._memory is None or all(save.id != save_id for save in self._planned):
            self._cancel(save_id)
        elif not pending.save.is_for_memory:
            pending.save.is_for_memory = True
            self._metrics.add(catalogue.DROPPED_BLOCKS, pending.save.run.blocks * pending.shards)

    def _cancel(self, save_id: int) -> None:
        if not (pending := self._pending[save_id]).is_cancelled:
            pending.is_cancelled = True
            self._cancelled.append(save_id)


def _blocks_of(chunks: dict[bytes, PinnedBlocks]) -> int:
    return sum(len(chunk.block_ids) for chunk in chunks.values())


def _remember(latest: OrderedDict[bytes, None], hashes: Sequence[bytes]) -> None:
    latest.update(dict.fromkeys(hashes))
    while len(latest) > _RECENT_CHUNKS:
        latest.popitem(last=False)
