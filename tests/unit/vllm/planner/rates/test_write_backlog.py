"""Which saves are given up when storage is slower than prefill."""

import collections

import pytest

from tests.unit.vllm.planner.rates.world import Clock
from ucm_adapt.vllm.planner.rates.write_backlog import WriteBacklog

TIMEOUT_S, SAVE_BLOCKS, STEP_S = 30, 512, 0.4


def run(blocks_per_s, steps):
    """Offers a save in each of `steps` steps. Returns how long each one that was written took."""
    clock = Clock()
    backlog = WriteBacklog(TIMEOUT_S, 256, clock)
    queue, waits, written = collections.OrderedDict(), [], 0
    for step in range(steps + 1000):
        clock.now += STEP_S
        written = written + blocks_per_s * STEP_S if queue else 0
        while queue and written >= SAVE_BLOCKS:
            save_id, since = queue.popitem(last=False)
            backlog.remove(save_id, SAVE_BLOCKS)
            waits.append(clock.now - since)
            written -= SAVE_BLOCKS
        if step < steps and backlog.has_room(SAVE_BLOCKS):
            backlog.add(step, SAVE_BLOCKS)
            queue[step] = clock.now
        for save_id in backlog.excess():
            assert queue.popitem()[0] == save_id
            backlog.remove(save_id)
    return waits


@pytest.mark.parametrize("blocks_per_s", [60, 240, 600])
def test_slow_storage_stays_busy_with_saves_that_end_well_before_their_deadline(blocks_per_s):
    waits = run(blocks_per_s, steps=1000)
    assert len(waits) * SAVE_BLOCKS >= 0.95 * blocks_per_s * 1000 * STEP_S
    assert max(waits) < 2 / 3 * TIMEOUT_S


@pytest.mark.parametrize(("blocks_per_s", "steps"), [(1300, 1000), (640, 16)])
def test_nothing_is_given_up_if_storage_keeps_up_or_soon_catches_up(blocks_per_s, steps):
    assert len(run(blocks_per_s, steps)) == steps


def test_an_engine_that_took_no_steps_says_nothing_about_storage():
    clock = Clock()
    backlog = WriteBacklog(TIMEOUT_S, 256, clock)
    for save_id in range(100):
        backlog.add(save_id, SAVE_BLOCKS)
    clock.now += 3600
    assert backlog.excess() == []
