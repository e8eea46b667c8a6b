"""Measures how fast this rank reads from storage, for the scheduler's choice to load or compute."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ucm_adapt.store import Outcome, Task
from ucm_adapt.vllm.messages import LinkReading, Progress, Read

# A load's copies wait for the kernels that were queued before them, which is not the link's fault.
# Those have run by the second plan after the load's own, so the load is timed from then on.
_PLANS_BEFORE_TIMING = 2
_INTERVAL_S = 0.01


@dataclass
class _MeteredRead:
    """A `Read` with its tasks, which can also have blocks that come from the memory tier."""

    id: int
    size: int  # in bytes, of the part that comes from storage
    tasks: Sequence[tuple[Task, int]]  # each with the bytes of one of its blocks
    started: float
    # What storage had served when it started, or None if it could join reads that were running.
    bytes_before: int | None
    timed_from_plan: float
    timed_from: float | None = None

    def seconds(self) -> float:
        return max(task.elapsed() for task, _ in self.tasks)

    def bytes(self, outcome: Outcome) -> int:
        return sum(task.count(outcome) * block_bytes for task, block_bytes in self.tasks)

    def is_done(self) -> bool:
        return all(task.done() for task, _ in self.tasks)


class LinkMeter:
    """Relates the bytes that storage has served to the time in which reads were waiting for it."""

    def __init__(
        self,
        rank: int,
        block_bytes: Mapping[int, int],
        in_flight_bytes: int,
        served_bytes: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`served_bytes` gives a running total, which leaves out the memory tier."""
        self._rank = rank
        self._block_bytes = dict(block_bytes)
        self._in_flight_bytes = in_flight_bytes
        self._served_bytes = served_bytes
        self._clock = clock
        self._reads: dict[str, _MeteredRead] = {}  # By request id.
        self._plans = 0
        self._latest_read = self._reported_read = -1
        self._last_reading, self._last_served = 0.0, 0

    def on_plan(self) -> None:
        """Call this before the plan's transfers start."""
        self._plans += 1

    def add(self, read: Read, tasks: Iterable[tuple[Task, int]]) -> None:
        """The read has just started. `tasks` has each of its tasks, with the task's group."""
        self._latest_read = read.id
        sized = [(task, self._block_bytes[group]) for task, group in tasks]
        size = sum(count * self._block_bytes.get(group, 0) for group, count in read.blocks.items())
        if not (sized and size):
            return
        now, served = self._clock(), self._served_bytes()
        if not self._reads:
            self._last_reading, self._last_served = now, served
        plan = self._plans + _PLANS_BEFORE_TIMING
        metered = _MeteredRead(read.id, size, sized, now, None if self._reads else served, plan)
        if read.is_prefetch:
            metered.timed_from = now
        elif 2 * size < sum(len(task.outcomes()) * block_bytes for task, block_bytes in sized):
            metered.timed_from_plan = float("inf")  # Its time is mostly that of the memory tier.
        self._reads[read.request_id] = metered

    def take_reading(self) -> LinkReading | None:
        """Returns what has happened since the last reading, if it is time for another."""
        has_news = self._latest_read != self._reported_read
        if not (self._reads or has_news):
            return None
        now = self._clock()
        ended = [request_id for request_id, read in self._reads.items() if read.is_done()]
        if not (ended or has_news) and now < self._last_reading + _INTERVAL_S:
            return None
        seconds, full_seconds = self._busy_seconds()
        served = self._served_bytes()
        reading = LinkReading(
            self._rank,
            self._block_bytes,
            self._in_flight_bytes,
            seconds,
            full_seconds,
            served - self._last_served + self._abandoned_bytes(ended) if seconds else 0,
            self._latest_read,
            {read.id: _progress(read, served) for read in self._reads.values()},
        )
        for request_id in ended:
            del self._reads[request_id]
        for read in self._reads.values():
            if read.timed_from is None and self._plans >= read.timed_from_plan:
                read.timed_from = now
        self._last_reading, self._last_served, self._reported_read = now, served, self._latest_read
        return reading

    def _abandoned_bytes(self, ended: Sequence[str]) -> int:
        """The bytes that a cancelled read had already asked for, and that storage still sends.

        They delay the reads that follow, so the link would look slower if they were left out.
        """
        first = next(iter(self._reads))
        if first not in ended or len(ended) == len(self._reads):
            return 0
        return min(self._reads[first].bytes(Outcome.CANCELLED), self._in_flight_bytes)

    def _busy_seconds(self) -> tuple[float, float]:
        """The `seconds` and `full_seconds` of a reading."""
        spans = sorted(
            (max(read.timed_from, self._last_reading), read.started + read.seconds(), read.size)
            for read in self._reads.values()
            if read.timed_from is not None
        )
        seconds = byte_seconds = covered_until = 0.0
        for start, end, size in spans:
            seconds += max(end - max(start, covered_until), 0)
            byte_seconds += max(end - start, 0) * size
            covered_until = max(covered_until, end)
        return seconds, min(seconds, byte_seconds / self._in_flight_bytes)


def _progress(read: _MeteredRead, served: int) -> Progress:
    """The blocks that are in memory come first, so the read is the last part of its tasks."""
    arrived = 0
    if read.bytes_before is not None:
        in_memory = sum(len(task.outcomes()) * size for task, size in read.tasks) - read.size
        arrived = min(max(read.bytes(Outcome.OK) - in_memory, 0), served - read.bytes_before)
    return Progress(min(read.bytes(Outcome.PENDING) / read.size, 1), arrived, read.seconds())
