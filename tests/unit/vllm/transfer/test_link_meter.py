"""What a worker reports about its link, from tasks that the test moves along by hand."""

import pytest

from tests.unit.vllm.planner.rates.world import Clock
from ucm_adapt.store import Outcome
from ucm_adapt.vllm.messages import Progress, Read
from ucm_adapt.vllm.transfer.link_meter import LinkMeter

BLOCK_BYTES, IN_FLIGHT_BYTES = 10, 1000


class Task:
    def __init__(self, clock, blocks):
        self._clock, self._started, self._ended = clock, clock.now, None
        self._outcomes = [Outcome.PENDING] * blocks

    def bring(self, blocks):
        first = self.count(Outcome.OK)
        self._outcomes[first : first + blocks] = [Outcome.OK] * blocks
        if self.done():
            self._ended = self._clock.now

    def cancel(self):
        self._outcomes = [Outcome.CANCELLED] * len(self._outcomes)
        self._ended = self._clock.now

    def outcomes(self):
        return self._outcomes

    def count(self, outcome):
        return self._outcomes.count(outcome)

    def done(self):
        return Outcome.PENDING not in self._outcomes

    def elapsed(self):
        return (self._ended or self._clock.now) - self._started


class Worker:
    def __init__(self):
        self.clock, self.served = Clock(), 0
        self.meter = LinkMeter(
            0, {0: BLOCK_BYTES}, IN_FLIGHT_BYTES, lambda: self.served, self.clock
        )

    def start(self, read_id, blocks, in_memory=0, is_prefetch=False):
        task = Task(self.clock, in_memory + blocks)
        self.meter.add(Read(read_id, str(read_id), {0: blocks}, is_prefetch), [(task, 0)])
        task.bring(in_memory)
        return task

    def serve(self, task, blocks, after):
        self.clock.now += after
        self.served += blocks * BLOCK_BYTES
        task.bring(blocks)

    def step(self):
        self.meter.on_plan()
        reading = self.meter.take_reading()
        return reading and (reading.seconds, reading.full_seconds, reading.bytes)


def test_a_load_is_timed_once_the_kernels_before_it_have_run():
    worker = Worker()
    task, readings = worker.start(0, 400), []
    for blocks in 0, 100, 100, 200:
        worker.serve(task, blocks, after=1)
        readings.append(worker.step())
    assert readings == [(0, 0, 0), (0, 0, 0), (1, 1, 1000), (1, 1, 2000)]
    assert worker.step() is None


def test_overlapping_reads_count_their_time_once_and_idle_time_not_at_all():
    worker = Worker()
    first, second = (worker.start(read_id, 100, is_prefetch=True) for read_id in range(2))
    worker.serve(first, 100, after=1)
    worker.serve(second, 100, after=1)
    worker.clock.now += 50
    worker.serve(worker.start(2, 100, is_prefetch=True), 100, after=1)
    worker.clock.now += 50
    assert worker.step() == (3, 3, 3000)


def test_a_read_is_not_charged_for_the_calls_that_a_cancelled_one_left_running():
    worker = Worker()
    first, _ = (worker.start(read_id, 400, is_prefetch=True) for read_id in range(2))
    worker.clock.now += 1
    first.cancel()
    assert worker.step() == (1, 1, IN_FLIGHT_BYTES)


def test_a_read_that_may_have_joined_another_proves_no_rate():
    worker = Worker()
    for task in [worker.start(read_id, 100, is_prefetch=True) for read_id in range(2)]:
        worker.serve(task, 100, after=1)
    assert worker.meter.take_reading().reads == {0: Progress(0, 1000, 1), 1: Progress(0, 0, 2)}


def test_a_small_read_counts_as_its_share_of_a_full_link():
    worker = Worker()
    worker.serve(worker.start(0, 10, is_prefetch=True), 10, after=1)
    assert worker.step() == (1, pytest.approx(0.1), 100)


def test_blocks_from_the_memory_tier_are_neither_timed_nor_progress():
    worker = Worker()
    task = worker.start(0, 100, in_memory=900)
    for _ in range(5):
        worker.serve(task, 10, after=1)
        assert worker.step() == (0, 0, 0)
    worker.clock.now += 1
    assert worker.meter.take_reading().reads == {0: Progress(0.5, 500, 6)}
