"""Where a request's chunks end, and how lookups and loads find them again."""

import functools
import itertools

import pytest

from tests.unit.vllm.planner.engine import BLOCK, full, prompt, saved_chunks, state, window
from ucm_adapt.store import Chunk
from ucm_adapt.vllm.planner.inputs import Checkpoint

TOKENS = prompt(10)


@pytest.fixture
def start(start):
    return functools.partial(start, chunk_tokens=4 * BLOCK)


def generate(engine, first, end):
    """Decodes the request "r" a token at a time, ends it, and returns the plans."""
    plans = [engine.step("r", at, at + 1) for at in range(first, end)]
    engine.planner.on_finished("r", end)
    return [*plans, engine.plan()]


def test_a_prompt_is_saved_as_whole_chunks_and_one_tail_whatever_its_steps(start):
    engine = start()
    engine.add("r", TOKENS)
    engine.admit("r")
    stops = [0, 50, 100, 150, len(TOKENS), len(TOKENS) + 1]
    plans = [engine.step("r", *step) for step in itertools.pairwise(stops)]
    assert saved_chunks(*plans) == [(0, 4), (4, 8), (8, 10)]


def test_an_answer_completes_the_prompts_last_chunk_and_ends_with_a_tail(start):
    engine = start()
    engine.write(engine.prefill("r", TOKENS).saves)
    assert saved_chunks(*generate(engine, len(TOKENS) + 1, 15 * BLOCK + 3)) == [(8, 12), (12, 15)]


def test_a_tail_and_the_chunk_that_shares_its_blocks_are_separate_saves(start):
    engine = start()
    engine.add("r", TOKENS)
    engine.admit("r")
    engine.step("r", 0, 12 * BLOCK)
    engine.planner.on_finished("r", 12 * BLOCK)
    first, second = engine.plan().saves
    assert first.run.block_ids == engine.pool.ids("r", range(10))
    assert second.run.block_ids == engine.pool.ids("r", range(8, 12))


@pytest.mark.parametrize(
    ("options", "params", "tail"),
    [({"lookahead": 6}, {}, (8, 9)), ({}, {"max_saved_tokens": 6 * BLOCK + 3}, (4, 6))],
)
def test_the_prompts_tail_ends_where_its_saves_have_to(start, options, params, tail):
    assert saved_chunks(start(**options).prefill("r", TOKENS, **params))[-1] == tail


def test_a_request_that_lacks_pins_at_its_end_saves_a_shorter_tail(start):
    engine = start(pool_blocks=12)
    plan = engine.prefill("r", TOKENS)
    engine.planner.on_finished("r", len(TOKENS))
    assert saved_chunks(plan, engine.plan()) == [(0, 4), (4, 6)]
    assert engine.planner.saves.dropped_blocks == 4


@pytest.mark.parametrize(
    ("last_blocks", "hit_blocks"),
    [([3, 7, 9], 10), ([3, 7, 8], 9), ([3, 4, 6], 7), ([1], 2), ([3, 9], 4), ([7, 9], 0)],
)
@pytest.mark.parametrize("tier", ["store", "put_in_memory"])
def test_a_hit_is_the_whole_chunks_and_then_the_longest_tail(start, tier, last_blocks, hit_blocks):
    engine = start()
    getattr(engine, tier)(TOKENS, last_blocks)
    engine.add("r", TOKENS)
    assert engine.ask("r").tokens == hit_blocks * BLOCK


def test_a_tail_in_one_tier_does_not_hide_the_whole_chunk_in_the_other(start):
    engine = start()
    engine.put_in_memory(TOKENS, [1, 7])
    engine.store(TOKENS, [3, 5, 8])
    engine.add("r", TOKENS)
    assert engine.ask("r").tokens == 9 * BLOCK


def test_a_load_takes_the_part_of_each_chunk_that_it_needs(start):
    engine = start()
    engine.store(TOKENS, [3, 7, 9])
    engine.add("r", TOKENS, max_loaded_tokens=7 * BLOCK)
    engine.admit("r", local_hit=2 * BLOCK)
    (run,) = engine.plan().loads[0].runs
    names = engine.hashes(TOKENS)
    assert run.chunks == [Chunk(names[3], 2, 2), Chunk(names[7], 4, 4), Chunk(names[9], 8, 1)]
    assert run.block_ids == engine.pool.ids("r", range(2, 9))


def test_a_chunk_that_goes_on_from_a_loaded_tail_has_the_tails_blocks_too(start):
    engine = start()
    engine.store(TOKENS, [3, 5])
    engine.add("r", TOKENS)
    engine.admit("r")
    engine.step("r", 6 * BLOCK, len(TOKENS))
    assert saved_chunks(engine.step("r", len(TOKENS), len(TOKENS) + 1)) == [(4, 8), (8, 10)]


class TestWindows:
    def test_a_chunk_has_only_the_window_of_its_end(self, start):
        plan = start(full(), window(1, 3)).prefill("r", TOKENS)
        assert saved_chunks(plan, group=1) == [(1, 4), (5, 8), (8, 10)]

    @pytest.mark.parametrize(("last_blocks", "hit_blocks"), [([7, 9], 10), ([9], 0), ([3, 7], 8)])
    def test_a_hit_needs_a_chunk_that_ends_with_it(self, start, last_blocks, hit_blocks):
        engine = start(full(), window(1, 3))
        engine.store(TOKENS, [3, 7, 9])
        engine.store(TOKENS, last_blocks, group=1)
        engine.add("r", TOKENS)
        assert engine.ask("r").tokens == hit_blocks * BLOCK

    def test_a_request_saves_no_block_from_before_the_window_that_it_resumed_with(self, start):
        engine = start(window(0, 3))
        engine.add("r", TOKENS)
        engine.admit("r", local_hit=9 * BLOCK)
        engine.step("r", 9 * BLOCK, len(TOKENS))
        assert saved_chunks(engine.step("r", len(TOKENS), len(TOKENS) + 1)) == [(6, 8), (8, 10)]

    def test_a_wide_window_holds_no_pin_while_its_request_decodes(self, start):
        engine = start(full(), window(1, 64))
        engine.write(engine.prefill("r", TOKENS).saves)
        assert not engine.pool.pins


class TestStates:
    def test_a_state_inside_a_chunk_gets_a_tail_in_every_attention_group(self, start):
        engine = start(full(), window(1, 8), state(2))
        engine.pool.caches_states = False
        engine.add("r", TOKENS)
        engine.admit("r")
        engine.step("r", 0, len(TOKENS), checkpoints=[Checkpoint(2, 777, 6 * BLOCK)])
        plan = engine.step("r", len(TOKENS), len(TOKENS) + 1)
        assert saved_chunks(plan, group=2) == [(5, 6)]
        assert (4, 6) in saved_chunks(plan, group=0) and (4, 6) in saved_chunks(plan, group=1)

    def test_an_answer_keeps_states_only_at_whole_chunks_and_at_its_end(self, start):
        engine = start(full(), state(1))
        engine.write(engine.prefill("r", TOKENS).saves)
        plans = generate(engine, len(TOKENS) + 1, 15 * BLOCK + 3)
        assert saved_chunks(*plans, group=1) == [(11, 12), (14, 15)]
        assert saved_chunks(*plans, group=0) == [(8, 12), (12, 15)]
