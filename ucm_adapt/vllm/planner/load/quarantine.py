"""Keeps vLLM from reusing a block that a stalled copy may still write to.

A copy on an accelerator cannot be withdrawn. One that misses its deadline fails its load, but can
still land at any time. So its blocks stay pinned until its worker reports that it has ended.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ucm_adapt.vllm.messages import Load, Report
from ucm_adapt.vllm.planner.pool import BlockPool


class Quarantine:
    """The owner of every pin that is taken for a load."""

    def __init__(self, pool: BlockPool, ranks: int) -> None:
        self._pool = pool
        self._ranks = ranks
        self._pins: Counter[int] = Counter()  # by block id
        # By request id: a layerwise load's blocks, and how many ranks have yet to report on it.
        self._layerwise_loads: dict[str, tuple[list[int], int]] = {}

    def pins(self) -> list[int]:
        """A block id for every pin."""
        return list(self._pins.elements())

    def on_loads_planned(self, loads: Iterable[Load]) -> None:
        """Pins the blocks of each layerwise load, since we would hear of a stall too late.

        vLLM keeps a waiting request's blocks until its load is reported. But the request of a
        layerwise load is running, so vLLM can preempt it and free its blocks before the report.
        """
        for load in loads:
            if load.layerwise:
                block_ids = [block_id for run in load.runs for block_id in run.block_ids]
                self._pin(block_ids)
                self._layerwise_loads[load.request_id] = block_ids, self._ranks

    def apply_report(self, report: Report) -> None:
        for _, block_ids in report.stalled:
            self._pin(block_ids)
        for block_ids in report.stall_ended:
            self._unpin(block_ids)
        for request_id, _ in report.loaded:
            if request_id in self._layerwise_loads:
                block_ids, ranks_left = self._layerwise_loads.pop(request_id)
                if ranks_left > 1:
                    self._layerwise_loads[request_id] = block_ids, ranks_left - 1
                else:
                    self._unpin(block_ids)

    def _pin(self, block_ids: list[int]) -> None:
        self._pool.pin(block_ids)
        self._pins.update(block_ids)

    def _unpin(self, block_ids: list[int]) -> None:
        # One at a time, since a state's block can be in the list twice, and vLLM would then put it
        # on its free list twice.
        for block_id in reversed(block_ids):
            self._pool.unpin([block_id])
        self._pins -= Counter(block_ids)
