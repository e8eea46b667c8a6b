"""Loads that run inside a forward pass, a few layers ahead of it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ucm_adapt.store import Outcome, Task
from ucm_adapt.vllm.messages import Load, Run
from ucm_adapt.vllm.shares import Shares

# Enough to keep storage busy. All layers of a long prompt at once would overfill its queues.
LAYERS_AHEAD = 4
_HEALTH_CHECK_S = 0.05
_SLOW = {Outcome.EXPIRED, Outcome.DROPPED}


class Piece(NamedTuple):
    load: Load
    run: Run
    task: Task


class LayeredPass:
    """One pass waits for no longer than `timeout_ms` in all, or until storage is given up."""

    def __init__(
        self,
        shares: Shares,
        order: Sequence[str],
        loads: Sequence[Load],
        watch_health: Callable[[], None],
    ) -> None:
        """`order` has the rank's layers as the model runs them."""
        self.loads = loads
        self.pieces: list[Piece] = []  # those that have ended
        self.late = False
        self._shares = shares
        self._watch_health = watch_health
        self._patience = shares.store.config.timeout_ms / 1000
        self._unstarted = deque(order)
        self._started: dict[str, list[Piece]] = {}
        self._failed: set[str] = set()
        runs = [(load, run) for load in loads for run in shares.own(load)]
        self._parts = {
            layer: (part, [(load, run) for load, run in runs if run.group == group])
            for group, share in shares.by_group.items()
            for part, layer in enumerate(share.layers)
        }
        # The Cache stage reads whole blocks. If they do not fit, it would do so for each layer.
        size = sum(len(run.hashes) * shares.block_bytes(run) for _, run in runs)
        self._whole = 0 < shares.store.cache_bytes < 2 * size
        self.read_ahead()

    def read_ahead(self) -> None:
        while self._unstarted and len(self._started) < LAYERS_AHEAD:
            self._start(self._unstarted.popleft())

    def wait_for(self, layer: str) -> None:
        """Returns once the layer is loaded, or its loads have failed."""
        if layer in self._unstarted:
            self._unstarted.remove(layer)
            self._start(layer)
        for piece in self._started.pop(layer, ()):
            self._wait(piece)

    def end(self) -> list[str]:
        """Stops every load. Returns the layers that ran without asking for theirs."""
        unasked = [*self._started, *self._unstarted]
        self._patience = 0
        self._unstarted.clear()
        for layer in list(self._started):
            self.wait_for(layer)
        return unasked

    def _start(self, layer: str) -> None:
        part, runs = self._parts[layer]
        parts = None if self._whole else range(part, part + 1)
        self._started[layer] = [
            Piece(load, run, self._shares.load(load, run, parts))
            for load, run in runs
            if load.request_id not in self._failed and not (self._whole and part)
        ]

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
