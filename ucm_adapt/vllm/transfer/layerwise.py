"""Loads that run inside a forward pass, a few layers ahead of it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ucm_adapt.store import Outcome, Task
from ucm_adapt.vllm.messages import BlockRun, Load
from ucm_adapt.vllm.transfer.shards import Shares

# Enough to keep storage busy. All layers of a long prompt at once would overfill its queues.
LAYERS_AHEAD = 4
_HEALTH_CHECK_S = 0.05
_SLOW = {Outcome.EXPIRED, Outcome.DROPPED}


class Piece(NamedTuple):
    load: Load
    run: BlockRun
    task: Task


class _Stretch(NamedTuple):
    """What is loaded, and waited for, in one go: a layer of a group, or all of them."""

    group: int
    parts: range | None


class LayeredPass:
    """One pass waits for no longer than `timeout_ms` in all, or until storage is given up."""

    def __init__(
        self,
        shares: Shares,
        order: Sequence[str],
        loads: Sequence[Load],
        watch_health: Callable[[], None],
    ) -> None:
        """`order` has the rank's layers as they are expected to run. It only guides read-ahead."""
        self.loads = loads
        self.pieces: list[Piece] = []  # those that have ended
        self.late = False
        self.asked: list[str] = []  # the layers, in the order in which they first ran
        self._shares = shares
        self._watch_health = watch_health
        self._patience = shares.store.config.timeout_ms / 1000
        self._failed: set[str] = set()
        self._runs = [(load, run) for load in loads for run in shares.own(load)]
        # The Cache stage reads whole blocks. If they do not fit, it would do so for each layer.
        size = sum(len(run.hashes) * shares.block_bytes(run) for _, run in self._runs)
        whole = 0 < shares.store.cache_bytes < 2 * size
        self._stretches = {
            layer: _Stretch(group, None if whole else range(part, part + 1))
            for group, share in shares.by_group.items()
            for part, layer in enumerate(share.layers)
        }
        self._unasked = list(order)
        self._unstarted = deque(dict.fromkeys(self._stretches[layer] for layer in order))
        self._started: dict[_Stretch, list[Piece]] = {}
        self.read_ahead()

    def read_ahead(self) -> None:
        while self._unstarted and len(self._started) < LAYERS_AHEAD:
            self._start(self._unstarted.popleft())

    def wait_for(self, layer: str) -> None:
        """Returns once all that the layer reads is loaded, or its loads have failed."""
        if layer in self._unasked:
            self._unasked.remove(layer)
            self.asked.append(layer)
        if layer in self._stretches:
            self._finish(self._stretches[layer])
            return
        # It reads another layer's KV, and we are not told which. Such layers usually run last.
        for stretch in [*self._started, *self._unstarted]:
            self._finish(stretch)
            self.read_ahead()

    def end(self) -> list[str]:
        """Stops every load. Returns the layers that ran without asking for theirs."""
        self._patience = 0
        self._unstarted.clear()
        for stretch in list(self._started):
            self._finish(stretch)
        return self._unasked

    def _start(self, stretch: _Stretch) -> None:
        self._started[stretch] = [
            Piece(load, run, self._shares.load(load, run, stretch.parts))
            for load, run in self._runs
            if run.group == stretch.group and load.request_id not in self._failed
        ]

    def _finish(self, stretch: _Stretch) -> None:
        if stretch in self._unstarted:
            self._unstarted.remove(stretch)
            self._start(stretch)
        for piece in self._started.pop(stretch, ()):
            self._wait(piece)

    def _wait(self, piece: Piece) -> None:
        task, began = piece.task, time.monotonic()
        patience = 0 if piece.load.request_id in self._failed else self._patience
        while (left := began + patience - time.monotonic()) > 0:
            if task.wait(min(left, _HEALTH_CHECK_S)):
                break
            self._watch_health()
        if not task.done():
            task.cancel()
            task.wait()
        self._patience -= time.monotonic() - began
        self.pieces.append(piece)
        if task.prefix() < len(piece.run.hashes):
            self._failed.add(piece.load.request_id)
            self.late |= self._patience <= 0 or not _SLOW.isdisjoint(task.counts())
