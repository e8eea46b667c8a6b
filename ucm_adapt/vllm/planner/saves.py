"""Decides what to save, and keeps those blocks from being reused until they are copied out."""

from __future__ import annotations

import bisect
import itertools
import time
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.metrics import Metrics, catalogue
from ucm_adapt.store import Use
from ucm_adapt.vllm.messages import BlockRun, Save
from ucm_adapt.vllm.planner.groups import Group, Keeps
from ucm_adapt.vllm.planner.pool import NO_BLOCK, Pool
from ucm_adapt.vllm.planner.request_state import Hold, Tracked

# How long a save may keep blocks from a request that cannot run without them.
PATIENCE_S = 0.25
_REMEMBERED_BLOCKS = 65_536


@dataclass
class _Pending:
    save: Save
    owner: Tracked | None  # the request that has the blocks too, until it stops
    owners_preemptions: int
    started: float
    ranks_copying: int
    ranks_writing: int
    stored: int  # the leading blocks that every rank so far has stored
    cancelled: bool = False

    @property
    def holds_spare_blocks(self) -> bool:
        owner = self.owner
        shared = owner and owner.running and owner.preemptions == self.owners_preemptions
        return self.ranks_copying > 0 and not shared


class Saves:
    """Blocks are first held, then saved: a fleeting group's would be gone once computed."""

    def __init__(
        self, pool: Pool, ranks: int, speculates: bool, tally: Metrics | None = None
    ) -> None:
        self.dropped = 0
        self.failing = False  # storage lost some of the last save that ran its course
        self._tally = Metrics() if tally is None else tally
        self._pool = pool
        self._ranks = ranks
        self._speculates = speculates
        self._room = pool.size() // 2  # the pins that are left
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        # These two are by group.
        self._in_flight: dict[int, set[bytes]] = defaultdict(set)
        self._lately: dict[int, OrderedDict[bytes, None]] = defaultdict(OrderedDict)
        self._planned: list[Save] = []
        self._cancelled: list[int] = []
        self._warn = ThrottledWarning()

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    @property
    def holds_spare_blocks(self) -> bool:
        """Whether finishing a save would give the pool blocks back."""
        return any(pending.holds_spare_blocks for pending in self._pending.values())

    def saved_lately(self, group: int, block: bytes) -> bool:
        return block in self._lately[group]

    def pins(self, requests: Iterable[Tracked]) -> list[int]:
        """Every pin, by its block. `requests` are all that may have holds."""
        saved = [p.save.run.block_ids for p in self._pending.values() if p.ranks_copying]
        held = [hold.block_ids for request in requests for hold in request.holds]
        return list(itertools.chain(*saved, *held))

    def hold(self, request: Tracked, group: Group, tokens: int, last_chance: bool) -> None:
        """Pin the group's blocks up to `tokens`. What does not fit waits, while it can."""
        first, end = request.saved[group.index], tokens // group.block_tokens
        if first >= end:
            return
        block_ids = self._pool.table(request.id, group.index, first, end)
        positions, room = list(range(first, first + len(block_ids))), self._room
        if group.keeps is not Keeps.ALL:
            kept = [
                self._is_kept(request, group, *at) for at in zip(positions, block_ids, strict=True)
            ]
            positions = list(itertools.compress(positions, kept))
            block_ids = list(itertools.compress(block_ids, kept))
            # These pins outlast the request's own, and must not get it preempted for ever.
            if request.preemptions > 1 and not last_chance:
                room = 0
        left_out = positions[room:]
        request.saved[group.index] = left_out[0] if left_out else end
        if block_ids := block_ids[:room]:
            self._pin(request, Hold(group, positions[:room], block_ids))
        if last_chance and left_out:
            self._drop(request, group, len(left_out))

    def hold_checkpoint(self, request: Tracked, group: Group, position: int, block_id: int) -> None:
        """Pin a state that is outside the table. It cannot wait: its step's end frees it."""
        if self._room:
            self._pin(request, Hold(group, [position], [block_id]))
        else:
            self._drop(request, group, 1)

    def start(self, request: Tracked, tokens: int) -> None:
        """Save the request's held blocks up to `tokens`, which are computed for certain."""
        holds, request.holds = request.holds, []
        for group, positions, block_ids in holds:
            if ready := bisect.bisect_left(positions, tokens // group.block_tokens):
                self._start(request, Hold(group, positions[:ready], block_ids[:ready]))
            if ready < len(positions):
                request.holds.append(Hold(group, positions[ready:], block_ids[ready:]))

    def let_go(self, request: Tracked) -> None:
        """The request's held blocks will never be computed, or not for certain."""
        while request.holds:
            self._unpin(request.holds.pop().block_ids)

    def copied(self, save_id: int) -> None:
        """One rank has no more use for a save's blocks."""
        pending = self._pending[save_id]
        pending.ranks_copying -= 1
        if pending.ranks_copying == 0:
            self._unpin(pending.save.run.block_ids)

    def finished(self, save_id: int, stored: int) -> None:
        """One rank is done with a save, which it has reported as copied."""
        pending = self._pending[save_id]
        pending.ranks_writing -= 1
        pending.stored = min(pending.stored, stored)
        if pending.ranks_writing == 0:
            del self._pending[save_id]
            run = pending.save.run
            if not pending.cancelled:
                self.failing = pending.stored < len(run.hashes)
                if self.failing and pending.owner is not None:
                    lost_from, first = pending.owner.lost_from, run.use.depth + pending.stored
                    lost_from[run.group] = min(lost_from.get(run.group, first), first)
            self._in_flight[run.group].difference_update(run.hashes)
            lately = self._lately[run.group]
            lately.update(dict.fromkeys(run.hashes[: pending.stored]))
            while len(lately) > _REMEMBERED_BLOCKS:
                lately.popitem(last=False)

    def make_room(self) -> None:
        """The engine is short of blocks: give up the saves that have kept it waiting."""
        started_by = time.monotonic() - PATIENCE_S
        for pending in self._pending.values():
            if pending.holds_spare_blocks and pending.started <= started_by:
                self._cancel(pending)

    def cancel_all(self) -> None:
        for pending in self._pending.values():
            self._cancel(pending)

    def take(self) -> tuple[list[Save], list[int]]:
        """The saves to start, and those to cancel."""
        taken = self._planned, self._cancelled
        self._planned, self._cancelled = [], []
        return taken

    def _is_kept(self, request: Tracked, group: Group, position: int, block_id: int) -> bool:
        """Whether a fleeting group's block has, or is about to have, what its position says."""
        if block_id == NO_BLOCK or group.keeps is Keeps.WINDOW:
            return block_id != NO_BLOCK
        # A state is written where a step ends. Only plain decoding ends one at every boundary.
        end = (position + 1) * group.block_tokens
        decoded = end >= request.prefill and not self._speculates
        return decoded or self._pool.is_cached(block_id, end)

    def _start(self, request: Tracked, hold: Hold) -> None:
        group, positions, block_ids = hold
        request.note_stored(group, positions)
        request.saved_from = min(request.saved_from, positions[0] * group.block_tokens)
        chain, first = request.chain, positions[0]
        chain.extend(request.inputs.tokens, (positions[-1] + 1) * group.block_tokens // chain.unit)
        hashes = chain.of(group.block_tokens, first, positions[-1] + 1)
        if len(hashes) > len(positions):
            hashes = [hashes[position - first] for position in positions]
        in_flight = self._in_flight[group.index]
        if not in_flight.isdisjoint(hashes):
            wanted = dict(zip(hashes, block_ids, strict=True))
            self._unpin([wanted.pop(taken) for taken in in_flight.intersection(hashes)])
            if not wanted:
                return
            hashes, block_ids = list(wanted), list(wanted.values())
        in_flight.update(hashes)
        run = BlockRun(group.index, hashes, block_ids, Use(request.used_at_ns, first))
        save = Save(next(self._ids), run, request.adapter)
        owner = request if group.keeps is Keeps.ALL else None
        self._pending[save.id] = _Pending(
            save,
            owner,
            request.preemptions,
            started=time.monotonic(),
            ranks_copying=self._ranks,
            ranks_writing=self._ranks,
            stored=len(hashes),
        )
        self._planned.append(save)

    def _pin(self, request: Tracked, hold: Hold) -> None:
        self._pool.pin(hold.block_ids)
        self._room -= len(hold.block_ids)
        request.holds.append(hold)

    def _drop(self, request: Tracked, group: Group, blocks: int) -> None:
        request.coverage = None  # its gap has a cause, and gets this warning alone
        self.dropped += blocks
        self._tally.add(catalogue.DROPPED_BLOCKS, blocks * len(group.shards))
        self._warn(
            f"dropped {blocks} blocks ({self.dropped} so far), "
            "since saves already hold half of the KV cache"
        )

    def _unpin(self, block_ids: list[int]) -> None:
        self._pool.unpin(block_ids)
        self._room += len(block_ids)

    def _cancel(self, pending: _Pending) -> None:
        if not pending.cancelled:
            pending.cancelled = True
            self._cancelled.append(pending.save.id)
