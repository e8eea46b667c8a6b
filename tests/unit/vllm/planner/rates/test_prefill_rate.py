"""The prefill rate comes out right or too slow, and never too fast."""

import pytest

from tests.unit.vllm.planner.rates.world import Clock
from ucm_adapt.vllm.planner.rates.prefill_rate import PrefillRate, StepTimer

STEP = 4096


def llama_seconds(start, end):
    """A token costs 40 microseconds at the start of a prompt, and twice that at 27k."""
    return 40e-6 * (end - start) * (1 + (start + end) / 2 / 27_000)


def measured(depth, seconds=llama_seconds):
    rate = PrefillRate()
    for start in range(0, depth, STEP):
        rate.add([range(start, start + STEP)], seconds(start, start + STEP))
    return rate


@pytest.mark.parametrize("tokens", [(0, 32_768), (0, 8192), (20_000, 30_000)])
def test_it_follows_the_growth_of_attention_where_it_has_measured(tokens):
    assert measured(32_768).seconds(*tokens) == pytest.approx(llama_seconds(*tokens), rel=0.04)


def test_it_overrates_the_cost_beyond_the_depth_that_it_has_measured():
    rate = measured(2 * STEP)
    assert 1 < rate.seconds(0, 128_000) / llama_seconds(0, 128_000) < 2
    assert rate.has_measured(STEP) and not rate.has_measured(128_000)


@pytest.mark.parametrize("slow_step", [0, STEP, 7 * STEP])
def test_a_step_that_compiled_hardly_counts(slow_step):
    rate = measured(32_768, lambda start, end: 30 if start == slow_step else 0.2)
    assert 1.6 <= rate.seconds(0, 32_768) + 1e-9 < 1.8


def test_small_steps_do_not_outweigh_a_large_one():
    rate = measured(STEP, lambda start, end: 0.2)
    for _ in range(5):
        rate.add([range(2000, 2300)], 0.1)
    assert rate.seconds(0, 2048) == pytest.approx(0.1)


class Steps:
    """Records what a `StepTimer` measures."""

    def __init__(self):
        self.clock, self.samples, self.ended = Clock(), [], {}
        self.timer = StepTimer(self, self.clock)

    def add(self, pieces, seconds):
        self.samples.append((sum(map(len, pieces)), round(seconds, 6)))

    def schedule(self, name, tokens=1000):
        self.ended[name] = False
        self.timer.on_scheduled([range(tokens)], lambda: self.ended[name])

    def end(self, *names, after):
        self.clock.now += after
        self.ended.update(dict.fromkeys(names, True))
        self.timer.poll()


def test_idle_time_is_in_no_step():
    steps = Steps()
    for name in "ab":
        steps.clock.now += 100
        steps.schedule(name)
        steps.end(name, after=1)
    assert steps.samples == [(1000, 1)] * 2


def test_a_step_that_is_scheduled_early_is_timed_from_the_end_of_the_one_before():
    steps = Steps()
    steps.schedule("a")
    for running, following in "ab", "bc":
        steps.schedule(following)
        steps.end(running, after=1)
    steps.end("c", after=1)
    assert steps.samples == [(1000, 1)] * 3


def test_the_last_step_of_an_executor_that_blocks_does_not_look_instant():
    steps = Steps()
    steps.schedule("a")
    steps.clock.now += 1
    steps.schedule("b")
    steps.end("a", after=1)
    steps.end("b", after=0.001)
    assert steps.samples == [(1000, 2)] * 2


def test_steps_that_end_together_are_one_sample_and_a_lost_step_is_none():
    steps = Steps()
    for name in "abc":
        steps.schedule(name)
    steps.ended["a"] = None
    steps.end("b", "c", after=3)
    assert steps.samples == [(2000, 3)]
