"""Decides what to save, and keeps those blocks from being reused until they are copied out."""

from __future__ import annotations

import itertools
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ucm_adapt.log import ThrottledWarning
from ucm_adapt.store import Use
from ucm_adapt.vllm.messages import Save
from ucm_adapt.vllm.request import Tracked

# How long a save may keep blocks from a request that cannot run without them.
PATIENCE_S = 0.25
_REMEMBERED_BLOCKS = 65_536


class Pool(Protocol):
    """The engine's KV blocks."""

    def size(self) -> int: ...
    def free(self) -> int: ...
    def pin(self, block_ids: Sequence[int]) -> None: ...
    def unpin(self, block_ids: Sequence[int]) -> None: ...


@dataclass
class _Pending:
    save: Save
    request: Tracked
    started: float
    ranks_copying: int
    ranks_writing: int
    stored: int  # the leading blocks that every rank so far has stored
    cancelled: bool = False

    @property
    def holds_spare_blocks(self) -> bool:
        return self.ranks_copying > 0 and not self.request.running


class Saves:
    def __init__(self, pool: Pool, ranks: int) -> None:
        self.lately: OrderedDict[bytes, None] = OrderedDict()
        self.dropped = 0
        self._pool = pool
        self._ranks = ranks
        self._room = pool.size() // 2  # the pins that are left
        self._ids = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._in_flight: set[bytes] = set()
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

    def add(self, request: Tracked, computed: int, last_chance: bool) -> None:
        """Save the request's first `computed` blocks. What does not fit waits, while it can."""
        end = min(computed, request.saved + self._room)
        request.chain.extend(request.tokens, end)
        hashes = request.chain.hashes
        blocks = [i for i in range(request.saved, end) if hashes[i] not in self._in_flight]
        request.saved = end
        if blocks:
            block_ids = [request.block_ids[i] for i in blocks]
            use = Use(request.used_at_ns, blocks[0])
            self._start(Save(next(self._ids), [hashes[i] for i in blocks], block_ids, use), request)
        if last_chance and end < computed:
            self.dropped += computed - end
            self._warn(
                f"dropped {computed - end} blocks ({self.dropped} so far), "
                "since saves already hold half of the KV cache"
            )

    def copied(self, save_id: int) -> None:
        """One rank has no more use for a save's blocks."""
        pending = self._pending[save_id]
        pending.ranks_copying -= 1
        if pending.ranks_copying == 0:
            self._pool.unpin(pending.save.block_ids)
            self._room += len(pending.save.block_ids)

    def finished(self, save_id: int, stored: int) -> None:
        """One rank is done with a save, which it has reported as copied."""
        pending = self._pending[save_id]
        pending.ranks_writing -= 1
        pending.stored = min(pending.stored, stored)
        if pending.ranks_writing == 0:
            del self._pending[save_id]
            self._in_flight.difference_update(pending.save.hashes)
            self.lately.update(dict.fromkeys(pending.save.hashes[: pending.stored]))
            while len(self.lately) > _REMEMBERED_BLOCKS:
                self.lately.popitem(last=False)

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

    def _start(self, save: Save, request: Tracked) -> None:
        self._pool.pin(save.block_ids)
        self._room -= len(save.block_ids)
        self._in_flight.update(save.hashes)
        self._pending[save.id] = _Pending(
            save, request, time.monotonic(), self._ranks, self._ranks, len(save.hashes)
        )
        self._planned.append(save)

    def _cancel(self, pending: _Pending) -> None:
        if not pending.cancelled:
            pending.cancelled = True
            self._cancelled.append(pending.save.id)
