"""Accounts for a finished store task: counts it in the metrics, and sums it up for the log."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ucm_adapt.metrics.accumulator import Metrics
from ucm_adapt.store import Outcome, Task


class TaskSummary(NamedTuple):
    """What a finished task achieved."""

    blocks: int  # the blocks that were found, loaded or saved
    size: int  # the bytes of those blocks
    seconds: float
    failures: Mapping[Outcome, int]  # how many of the other blocks had each outcome
    error: str  # the store's reason for the first failure, or an empty string

    def __str__(self) -> str:
        """The part of a debug line that is the same under every engine."""
        return f"blocks: {self.blocks}, bytes: {self.size}, time: {self.seconds * 1e3:.2f} ms"

    @property
    def gb_per_s(self) -> float:
        return self.size / max(self.seconds, 1e-9) / 1e9

    def describe_failures(
        self, ignored: Collection[Outcome] = (), totals: Mapping[Outcome, int] | None = None
    ) -> str:
        """Returns text such as "2 missing, 1 damaged", or an empty string if nothing failed.

        With the process's running `totals`, each part reads like "1 damaged (5 so far)".
        """
        parts = []
        for outcome, count in self.failures.items():
            if outcome not in ignored:
                so_far = "" if totals is None else f" ({totals[outcome]} so far)"
                parts.append(f"{count} {outcome.name.lower()}{so_far}")
        return ", ".join(parts)


def summarize(task: Task, block_bytes: int = 0, seconds: float | None = None) -> TaskSummary:
    """`seconds` replaces the task's own time, for a transfer that was made of several tasks."""
    failures = task.counts()
    blocks = failures.pop(Outcome.OK, 0)
    seconds = task.elapsed() if seconds is None else seconds
    return TaskSummary(blocks, blocks * block_bytes, seconds, failures, task.error())


def record_load(
    metrics: Metrics, task: Task, block_bytes: int, seconds: float | None = None
) -> TaskSummary:
    """Counts the blocks that a load delivered, and returns the load's summary."""
    summary = summarize(task, block_bytes, seconds)
    metrics.count_load(summary.blocks, summary.size, summary.seconds)
    return summary


def record_save(metrics: Metrics, task: Task, block_bytes: int) -> TaskSummary:
    """Counts the blocks that a save stored or dropped, and returns the save's summary."""
    summary = summarize(task, block_bytes)
    dropped = sum(summary.failures.values())
    metrics.count_save(summary.blocks, summary.size, summary.seconds, dropped)
    return summary
