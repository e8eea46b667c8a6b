"""What the workers are reading from storage, and how long reads take there.

The *link* is the way from storage to a worker. Loads and prefetches share it. They are taken to go
in the order in which they started, although the store lets a short one overtake. Blocks in a memory
tier do not use the link. A request needs all its ranks, so every time here is that of the slowest.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ucm_adapt.vllm.messages import LinkReading, Read

# Nothing is concluded from less time than this with a full link.
EVIDENCE_S = 1.0
# A rate is that of the last `_WINDOW_S`. That is stretched, up to `_LONGEST_WINDOW_S`, until it has
# `_WINDOW_ROUNDS` times the bytes in flight, since parallel reads tend to end all at once.
_WINDOW_S = 2.0
_LONGEST_WINDOW_S = 10.0
_WINDOW_ROUNDS = 4
_SAMPLE_S = 0.05
# A read that beats the best rate by this factor shows that the earlier samples are out of date. Its
# own rate takes their place, unless it is so much higher that it may have come from a page cache.
_RECOVERY = 1.5
_DOUBTFUL_RECOVERY = 4


class Cost(NamedTuple):
    """The seconds that some reads take. Only `at_best` is evidence against them."""

    at_best: float = 0
    likely: float = 0

    def plus(self, other: Cost, share: float = 1) -> Cost:
        return Cost(self.at_best + share * other.at_best, self.likely + share * other.likely)


@dataclass
class _Sample:
    """The fields are those of `LinkReading`."""

    seconds: float = 0
    full_seconds: float = 0
    bytes: int = 0

    def add(self, other: _Sample, sign: int = 1) -> None:
        self.seconds += sign * other.seconds
        self.full_seconds += sign * other.full_seconds
        self.bytes += sign * other.bytes


class _RankLink:
    """One rank's recent readings."""

    def __init__(self, first: LinkReading) -> None:
        self._block_bytes = first.block_bytes
        self._in_flight = first.in_flight_bytes
        self._samples: deque[_Sample] = deque()
        self._total = _Sample()

    @property
    def is_known(self) -> bool:
        return self._total.full_seconds >= EVIDENCE_S

    def cost(self, blocks: Mapping[int, int]) -> Cost:
        size = sum(count * self._block_bytes.get(group, 0) for group, count in blocks.items())
        # A link that has brought nothing is still given some reads, which then measure it anew.
        likely_rate = max(self._total.bytes, self._in_flight / 2) / self._total.seconds
        return Cost(size / self._best_rate(), size / likely_rate)

    def add(self, reading: LinkReading) -> None:
        if self.is_known:
            shown, best = self._quickest_read(reading), self._best_rate()
            if shown >= _RECOVERY * best:
                self._samples, self._total = deque(), _Sample()
                if shown < _DOUBTFUL_RECOVERY * best:
                    self._append(_Sample(EVIDENCE_S, EVIDENCE_S, int(shown * EVIDENCE_S)))
                return
        if reading.seconds:
            self._append(_Sample(reading.seconds, reading.full_seconds, reading.bytes))

    def _append(self, sample: _Sample) -> None:
        if not self._samples or self._samples[-1].full_seconds >= _SAMPLE_S:
            self._samples.append(_Sample())
        self._samples[-1].add(sample)
        self._total.add(sample)
        while self._is_enough_without(self._samples[0]):
            self._total.add(self._samples.popleft(), -1)

    def _best_rate(self) -> float:
        """The rate if the reads in flight are about to end, and if more at once cost no time."""
        return (self._total.bytes + self._in_flight) / self._total.full_seconds

    def _quickest_read(self, reading: LinkReading) -> float:
        """A rate that the link has surely reached, by a read that is large enough to tell."""
        large = (r for r in reading.reads.values() if 4 * r.arrived_bytes >= self._in_flight)
        return max((read.arrived_bytes / read.seconds for read in large), default=0)

    def _is_enough_without(self, oldest: _Sample) -> bool:
        seconds = self._total.full_seconds - oldest.full_seconds
        has_rounds = self._total.bytes - oldest.bytes >= _WINDOW_ROUNDS * self._in_flight
        return seconds >= (_WINDOW_S if has_rounds else _LONGEST_WINDOW_S)


@dataclass
class _QueuedRead:
    read: Read
    first_chunk: bytes
    pending: list[float]  # the share that is still to come, on each rank


class PendingRead(NamedTuple):
    """What is left of one request's read."""

    request_id: str
    first_chunk: bytes  # the name of its first chunk
    share: float
    cost: Cost


class Link:
    """The queue of reads, and the rate of each rank."""

    def __init__(self, ranks: int) -> None:
        self._rank_count = ranks
        self._ranks: dict[int, _RankLink] = {}
        self._known: list[_RankLink] = []
        self._queue: dict[str, _QueuedRead] = {}  # by request id, in order
        self._read_ids = itertools.count()
        self._planned: list[Read] = []

    @property
    def is_known(self) -> bool:
        """Whether some rank has clear evidence of its rate. Until then, every cost is 0."""
        return bool(self._known)

    @property
    def is_idle(self) -> bool:
        return not self._queue

    def is_reading(self, request_id: str) -> bool:
        return request_id in self._queue

    def cost(self, blocks: Mapping[int, int]) -> Cost:
        """The time to read so many blocks of each group, once the queue is empty."""
        costs = [rank.cost(blocks) for rank in self._known]
        return Cost(*map(max, zip(*costs, strict=True)))

    def queue(self) -> Iterator[PendingRead]:
        """The reads in order. The store reads a chunk once, so those of one prefix cost as one."""
        paid: dict[bytes, Cost] = {}  # by first chunk
        for request_id, queued in self._queue.items():
            share, before = max(queued.pending), paid.get(queued.first_chunk, Cost())
            paid[queued.first_chunk] = max(
                before, Cost().plus(self.cost(queued.read.blocks), share)
            )
            yield PendingRead(
                request_id, queued.first_chunk, share, paid[queued.first_chunk].plus(before, -1)
            )

    def start(
        self, request_id: str, first_chunk: bytes, blocks: dict[int, int], is_prefetch: bool
    ) -> None:
        """A load takes the place of its request's prefetch, whose reads it shares."""
        read = Read(next(self._read_ids), request_id, blocks, is_prefetch)
        self._queue[request_id] = _QueuedRead(read, first_chunk, [1.0] * self._rank_count)
        self._planned.append(read)

    def remove(self, request_id: str) -> None:
        """The request's read is being cancelled."""
        self._queue.pop(request_id, None)

    def take(self) -> list[Read]:
        """The reads that were started since the last call."""
        planned, self._planned = self._planned, []
        return planned

    def add(self, reading: LinkReading) -> None:
        if reading.rank not in self._ranks:
            self._ranks[reading.rank] = _RankLink(reading)
        self._ranks[reading.rank].add(reading)
        self._known = [rank for rank in self._ranks.values() if rank.is_known]
        for request_id, queued in list(self._queue.items()):
            if queued.read.id <= reading.latest_read:
                progress = reading.reads.get(queued.read.id)
                queued.pending[reading.rank] = progress.pending if progress else 0
                if not any(queued.pending):
                    del self._queue[request_id]
