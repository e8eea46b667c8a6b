"""Layerwise loads, which run during a forward pass and stay a few layers ahead of it."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ucm_adapt.store import Outcome
from ucm_adapt.vllm.messages import Load
from ucm_adapt.vllm.transfer.shards import ShardedStore
from ucm_adapt.vllm.transfer.tasks import LoadTask

# How many layers are loaded at a time. That is enough to keep storage busy, whereas all the layers
# of a long prompt at once would overfill the store's queues.
LAYERS_AHEAD = 4
_HEALTH_CHECK_S = 0.05
# These outcomes mean that storage is too slow, and not that a block is missing or damaged.
_SLOW = {Outcome.EXPIRED, Outcome.DROPPED}


class _LayerRange(NamedTuple):
    """The layers of one cache group that are loaded, and waited for, together."""

    group: int
    parts: range | None  # One layer's part of the shard's memory, or None for all its layers.


class LayerwisePass:
    """The layerwise loads of one forward pass.

    The pass waits for at most `timeout_ms` over all its layers, and stops waiting sooner if the
    health check finds that storage has stalled. A load that is not done by then fails.
    """

    def __init__(
        self,
        shards: ShardedStore,
        order: Sequence[str],
        loads: Sequence[Load],
        check_health: Callable[[], None],
    ) -> None:
        """`order` has the rank's layers as they are expected to run. It only guides read-ahead."""
        self.loads = loads
        self.finished_tasks: list[LoadTask] = []
        self.timed_out = False  # Whether a load has failed because storage was too slow.
        self.observed_order: list[str] = []  # The layers, as they first called their hooks.
        self._shards = shards
        self._check_health = check_health
        self._seconds_left = shards.store.config.timeout_ms / 1000
        self._failed_requests: set[str] = set()
        self._runs = [(load, run) for load in loads for run in shards.local_runs(load)]
        whole_blocks = self._would_thrash_memory_tier()
        self._ranges = {
            layer: _LayerRange(group, None if whole_blocks else range(part, part + 1))
            for group, shard in shards.by_group.items()
            for part, layer in enumerate(shard.layers)
        }
        self._pending_layers = list(order)  # They have yet to call their hooks.
        self._unstarted = deque(dict.fromkeys(self._ranges[layer] for layer in order))
        self._started: dict[_LayerRange, list[LoadTask]] = {}
        self.read_ahead()

    def read_ahead(self) -> None:
        """Starts to load the next layers, until `LAYERS_AHEAD` are under way."""
        while self._unstarted and len(self._started) < LAYERS_AHEAD:
            self._start(self._unstarted.popleft())

    def wait_for(self, layer: str) -> None:
        """Returns once all the KV that the layer reads has been loaded, or has failed to load."""
        if layer in self._pending_layers:
            self._pending_layers.remove(layer)
            self.observed_order.append(layer)
        if layer in self._ranges:
            self._finish(self._ranges[layer])
            return
        # This layer reads another layer's KV, and vLLM does not say whose, so wait for every layer.
        # That costs little, because such layers usually run last.
        for layers in [*self._started, *self._unstarted]:
            self._finish(layers)
            self.read_ahead()

    def end(self) -> list[str]:
        """Stops every load, and returns the layers that have run without calling their hooks."""
        self._seconds_left = 0
        self._unstarted.clear()
        for layers in list(self._started):
            self._finish(layers)
        return self._pending_layers

    def _would_thrash_memory_tier(self) -> bool:
        """Whether the loads need over half of the memory tier, and so must not go layer by layer.

        The memory tier reads whole blocks from storage even if one layer is asked for. If they did
        not stay in it, it would read them all again for each layer.
        """
        size = sum(run.blocks * self._shards.block_bytes(run) for _, run in self._runs)
        return 0 < self._shards.store.cache_bytes < 2 * size

    def _start(self, layers: _LayerRange) -> None:
        self._started[layers] = [
            LoadTask(load, run, self._shards.load(load, run, layers.parts))
            for load, run in self._runs
            if run.group == layers.group and load.request_id not in self._failed_requests
        ]

    def _finish(self, layers: _LayerRange) -> None:
        """Waits for the layers' loads, and first starts them if read-ahead has not."""
        if layers in self._unstarted:
            self._unstarted.remove(layers)
            self._start(layers)
        for load_task in self._started.pop(layers, ()):
            self._wait(load_task)

    def _wait(self, load_task: LoadTask) -> None:
        load, run, task = load_task
        began = time.monotonic()
        # If one of a request's layers has failed, the others are of no use and not worth a wait.
        timeout = 0 if load.request_id in self._failed_requests else self._seconds_left
        while (left := began + timeout - time.monotonic()) > 0:
            if task.wait(min(left, _HEALTH_CHECK_S)):
                break
            self._check_health()  # If storage has stalled, this ends the task.
        if not task.done():
            task.cancel()
            task.wait()  # A copy that is already running must end before the layer runs.
        self._seconds_left -= time.monotonic() - began
        self.finished_tasks.append(load_task)
        if task.prefix() < run.blocks:
            self._failed_requests.add(load.request_id)
            if self._seconds_left <= 0 or not _SLOW.isdisjoint(task.counts()):
                self.timed_out = True
