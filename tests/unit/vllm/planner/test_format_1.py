"""Blocks in format 1, which the planner reads as a second source."""

import functools

import pytest

from tests.unit.vllm.planner.engine import BLOCK, FORMAT_1, full, prompt, saved_chunks, window

TOKENS = prompt(10)


@pytest.fixture
def start(start):
    return functools.partial(start, chunk_tokens=4 * BLOCK, format_1=FORMAT_1)


@pytest.mark.parametrize(
    ("old_blocks", "new_chunks", "hit_blocks", "is_old"),
    [(7, [], 7, True), (7, [3], 7, True), (7, [3, 6], 7, False), (3, [3, 7], 8, False)],
)
def test_the_longer_hit_is_loaded(start, old_blocks, new_chunks, hit_blocks, is_old):
    engine = start()
    hashes = engine.store_in_format_1(TOKENS, range(old_blocks))
    engine.store(TOKENS, new_chunks)
    engine.add("r", TOKENS)
    assert engine.admit("r").tokens == hit_blocks * BLOCK
    plan = engine.plan()
    (run,) = plan.loads[0].runs
    assert (run.owner is None) == (run.hashes == hashes) == is_old
    assert plan.format_1_namespace == FORMAT_1


def test_what_was_loaded_from_format_1_is_saved_in_format_2(start):
    engine = start()
    engine.store_in_format_1(TOKENS, range(10))
    engine.add("r", TOKENS)
    engine.admit("r")
    engine.step("r", 10 * BLOCK, len(TOKENS))
    plan = engine.step("r", len(TOKENS), len(TOKENS) + 1)
    assert saved_chunks(plan) == [(0, 4), (4, 8), (8, 10)]


@pytest.mark.parametrize("groups", [[full(), window(1, 2)], [window(0, 2)]])
def test_a_window_hits_at_any_block(start, groups):
    engine = start(*groups)
    for group in groups:
        engine.store_in_format_1(TOKENS, group.needed_blocks(7 * BLOCK), group.index)
    engine.add("r", TOKENS)
    assert engine.ask("r").tokens == 7 * BLOCK


@pytest.mark.parametrize(("old_blocks", "questions"), [(0, 1), (8, 2)])
def test_format_1_is_not_searched_if_it_cannot_do_better(start, old_blocks, questions):
    def stats(engine):
        engine.add("r", TOKENS)
        assert engine.ask("r").tokens == 8 * BLOCK
        return engine.faults.calls("stat")

    engine = start()
    engine.store(TOKENS, [3, 7])
    engine.store_in_format_1(TOKENS, range(old_blocks))
    assert stats(engine) == stats(start(format_1=None)) + questions


def test_a_consumer_waits_for_a_producer_that_writes_format_1(start):
    engine = start(handoff_timeout=600)
    (last_block,) = engine.store_in_format_1(TOKENS, [9])
    engine.add("r", TOKENS, last_block=last_block)
    assert engine.ask("r") is None
    engine.store_in_format_1(TOKENS, range(9))
    assert engine.wait_for_match("r").tokens == 10 * BLOCK


def test_format_1_is_left_behind_with_the_old_weights(start):
    engine = start()
    engine.store_in_format_1(TOKENS, range(10))
    engine.add("r", TOKENS)
    engine.planner.move_to(bytes([2]) * 16)
    assert engine.ask("r").tokens == 0 and engine.plan().format_1_namespace is None
