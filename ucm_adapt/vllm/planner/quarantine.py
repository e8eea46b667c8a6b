"""Keeps the engine from reusing a block that a copy may yet write to.

A copy on an accelerator cannot be withdrawn. One that is past its deadline has failed its load,
but can land at any time, so its blocks stay pinned until its worker says that it has ended.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ucm_adapt.vllm.messages import Load, Report
from ucm_adapt.vllm.planner.pool import Pool


class Quarantine:
    def __init__(self, pool: Pool, ranks: int) -> None:
        self._pool = pool
        self._ranks = ranks
        self._pins: Counter[int] = Counter()
        # By request id: a layerwise load's blocks, and the ranks that have yet to report on it.
        self._in_pass: dict[str, tuple[list[int], int]] = {}

    def pins(self) -> list[int]:
        return list(self._pins.elements())

    def watch(self, loads: Iterable[Load]) -> None:
        """The engine keeps a waiting load's blocks itself, but can free a running request's."""
        for load in loads:
            if load.layerwise:
                block_ids = [block_id for run in load.runs for block_id in run.block_ids]
                self._pin(block_ids)
                self._in_pass[load.request_id] = block_ids, self._ranks

    def absorb(self, report: Report) -> None:
        for _, block_ids in report.stalled:
            self._pin(block_ids)
        for block_ids in report.stall_ended:
            self._unpin(block_ids)
        for request_id, _ in report.loaded:
            if request_id in self._in_pass:
                block_ids, ranks = self._in_pass.pop(request_id)
                if ranks > 1:
                    self._in_pass[request_id] = block_ids, ranks - 1
                else:
                    self._unpin(block_ids)

    def _pin(self, block_ids: list[int]) -> None:
        self._pool.pin(block_ids)
        self._pins.update(block_ids)

    def _unpin(self, block_ids: list[int]) -> None:
        for block_id in reversed(block_ids):  # singly, since a state's block can be named twice
            self._pool.unpin([block_id])
        self._pins -= Counter(block_ids)
