"""How many tokens the planner offers to load."""

import pytest

from tests.unit.vllm.planner.engine import BLOCK, full, prompt, state, window
from ucm_adapt.vllm.planner.planner import Match

TOKENS = prompt(6)


@pytest.mark.parametrize(
    ("stored", "hit_blocks"), [([], 0), ([0, 1, 2], 3), ([0, 1, 3, 4], 2), ([1, 2], 0)]
)
def test_a_hit_is_the_stored_prefix_up_to_the_first_gap(start, stored, hit_blocks):
    engine = start()
    engine.store(TOKENS, stored)
    engine.add("r", TOKENS)
    assert engine.ask("r") == Match(hit_blocks * BLOCK)


def test_a_prompt_that_is_stored_whole_leaves_one_token_to_compute(start):
    engine, tokens = start(), prompt(4, extra=0)
    engine.store(tokens, range(4))
    engine.add("r", tokens)
    assert engine.ask("r").tokens == 4 * BLOCK - 1


@pytest.mark.parametrize(
    ("local_hit", "loaded"), [(BLOCK, 3 * BLOCK), (4 * BLOCK, 0), (5 * BLOCK, 0), (BLOCK + 8, 0)]
)
def test_only_whole_blocks_after_the_local_hit_are_loaded(start, local_hit, loaded):
    engine = start()
    engine.store(TOKENS, range(4))
    engine.add("r", TOKENS)
    assert engine.ask("r", local_hit).tokens == loaded


@pytest.mark.parametrize(
    ("request_", "loaded"),
    [
        ({"salt": "another tenant"}, 0),
        ({"may_load": False}, 0),
        ({"load": False}, 0),
        ({"max_loaded_tokens": 2 * BLOCK + 9}, 2 * BLOCK),
    ],
)
def test_a_request_loads_no_more_than_it_may(start, request_, loaded):
    engine = start()
    engine.store(TOKENS, range(6))
    engine.add("r", TOKENS, **request_)
    assert engine.ask("r").tokens == loaded


def test_a_request_that_was_never_added_bypasses_the_cache(start):
    planner = start().planner
    assert planner.match("unknown", 100, 0) == Match()
    planner.on_scheduled("unknown", 100, 100, 101)
    assert planner.on_finished("unknown", 100) is None
    assert not planner.build_plan({}).saves


def test_a_request_is_deferred_while_storage_is_silent(start):
    engine = start()
    engine.store(TOKENS, range(6))
    engine.faults.inject("stat", hang=True)
    engine.add("r", TOKENS)
    assert engine.planner.match("r", len(TOKENS), 0) is None


def test_memory_and_storage_fill_each_others_gaps(start):
    engine = start()
    engine.store(TOKENS, [1, 2, 4])
    engine.put_in_memory(TOKENS, [0, 3])
    engine.add("r", TOKENS)
    assert engine.ask("r").tokens == 5 * BLOCK


def test_a_block_in_memory_counts_only_if_every_rank_has_it(start):
    engine = start(full(shards=((0, 0), (1, 1))), ranks=2)
    engine.put_in_memory(TOKENS, [0, 1, 2], rank=0)
    engine.put_in_memory(TOKENS, [0, 1], rank=1)
    engine.add("r", TOKENS)
    assert engine.ask("r").tokens == 2 * BLOCK


def test_a_miss_is_looked_up_again_if_its_block_was_saved_while_it_queued(start):
    engine = start()
    engine.add("queued", TOKENS)
    assert engine.ask("queued").tokens == 0
    engine.write(engine.prefill("first", TOKENS).saves)
    assert engine.ask("queued").tokens == 6 * BLOCK


@pytest.mark.parametrize(
    ("other", "stored", "hit_blocks"),
    [
        (state(1), [1, 3], 4),
        (state(1), [5], 0),  # it lies beyond the attention blocks
        (window(1, 2), [1, 2, 4], 3),
        (window(1, 2), [0], 1),  # a window cannot reach back past the prompt's start
    ],
)
def test_a_hit_ends_where_every_group_has_what_it_needs(start, other, stored, hit_blocks):
    engine = start(full(), other)
    engine.store(TOKENS, range(5))
    engine.store(TOKENS, stored, group=1)
    engine.add("r", TOKENS)
    assert engine.ask("r").tokens == hit_blocks * BLOCK


def test_a_state_at_the_very_end_of_a_prompt_cannot_be_resumed_from(start):
    engine, tokens = start(full(), state(1)), prompt(4, extra=0)
    engine.store(tokens, range(4))
    engine.store(tokens, [1, 3], group=1)
    engine.add("r", tokens)
    assert engine.ask("r").tokens == 2 * BLOCK


class TestWhereAStateIsKept:
    def boundary(self, engine, tokens=TOKENS, **params):
        engine.add("r", tokens, **params)
        return engine.ask("r").shared_prefix_boundary

    def test_vllm_chooses_if_we_have_no_reason_to(self, start):
        assert self.boundary(start(full(), state(1))) == 0

    def test_where_the_prompt_diverges_from_a_stored_one(self, start):
        engine = start(full(), state(1), keeps_states_inside_blocks=True)
        engine.store(TOKENS, range(3))
        assert self.boundary(engine) == 3 * BLOCK

    def test_at_the_end_of_what_the_request_lets_us_save(self, start):
        engine = start(full(), state(1))
        engine.store(TOKENS, range(3))
        assert self.boundary(engine, max_saved_tokens=2 * BLOCK + 1) == 2 * BLOCK

    def test_where_a_decode_server_can_resume(self, start):
        engine = start(full(), state(1), names_last_block=True)
        assert self.boundary(engine, prompt(6, extra=0), do_remote_decode=True) == 5 * BLOCK

    def test_at_the_last_block_if_vllm_would_keep_it_inside_one(self, start):
        engine = start(full(), state(1), keeps_states_inside_blocks=True)
        assert self.boundary(engine) == 6 * BLOCK
