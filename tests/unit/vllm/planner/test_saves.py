"""What the planner saves and when, and that it gives back every block that it pins."""

import random

import pytest

from tests.unit.vllm.planner.engine import BLOCK, full, prompt, saved_ids, state, window
from ucm_adapt.vllm.planner.inputs import Checkpoint
from ucm_adapt.vllm.planner.rates.write_backlog import WriteBacklog
from ucm_adapt.vllm.planner.save import saves
from ucm_adapt.vllm.planner.save.save_schedule import GENERATED_TOKENS_PER_SAVE

TOKENS = prompt(6)


def admitted(engine, tokens=TOKENS, **request):
    engine.add("r", tokens, **request)
    engine.admit("r")
    return engine


def test_a_block_is_saved_only_once_the_step_that_computes_it_has_ended(start):
    engine = admitted(start())
    assert not engine.step("r", 0, 3 * BLOCK).saves
    assert not engine.step("r", 3 * BLOCK, 5 * BLOCK, in_flight=3 * BLOCK).saves
    plan = engine.step("r", 5 * BLOCK, len(TOKENS), in_flight=2 * BLOCK)
    assert saved_ids(plan) == engine.pool.ids("r", range(3))
    assert plan.saves[0].run.hashes == engine.hashes(TOKENS)[:3]


def test_a_local_hit_is_saved_only_once_the_request_has_computed_on_top_of_it(start):
    engine = start()
    engine.add("r", TOKENS)
    engine.admit("r", local_hit=4 * BLOCK)
    assert not engine.step("r", 4 * BLOCK, 4 * BLOCK + 1).saves
    plan = engine.step("r", 4 * BLOCK + 1, 4 * BLOCK + 2)
    assert saved_ids(plan) == engine.pool.ids("r", range(4))


def test_a_block_waits_for_the_tokens_that_a_draft_looks_ahead_to(start):
    plan = start(lookahead=6).prefill("r", TOKENS)
    assert len(saved_ids(plan)) == 5


def test_generated_blocks_are_saved_in_batches_and_at_the_end(start):
    engine = start()
    engine.prefill("r", TOKENS)
    end = len(TOKENS) + GENERATED_TOKENS_PER_SAVE + 2 * BLOCK
    plans = [engine.step("r", at, at + 1) for at in range(len(TOKENS) + 1, end)]
    assert [len(saved_ids(plan)) for plan in plans if plan.saves] == [256 // BLOCK]
    engine.planner.on_finished("r", end)
    assert len(saved_ids(engine.plan())) == 2


@pytest.mark.parametrize(
    ("options", "params", "blocks"),
    [
        ({"may_save": False}, {}, 0),
        ({}, {"save": False}, 0),
        ({}, {"max_saved_tokens": 2 * BLOCK + 9}, 2),
    ],
)
def test_a_request_saves_no_more_than_it_may(start, options, params, blocks):
    engine = start(**options)
    plan = engine.prefill("r", TOKENS, **params)
    engine.planner.on_finished("r", len(TOKENS))
    assert len(saved_ids(plan, engine.plan())) == blocks


def test_a_limit_that_is_set_while_the_request_runs_holds_from_then_on(start):
    engine = admitted(start())
    engine.step("r", 0, len(TOKENS))
    assert engine.planner.limit_saves("r", 3 * BLOCK)
    engine.planner.on_finished("r", len(TOKENS))
    assert len(saved_ids(engine.plan())) == 3


def test_blocks_that_another_request_is_saving_are_not_saved_twice(start):
    engine = start()
    first = engine.prefill("a", TOKENS[: 4 * BLOCK + 1])
    second = engine.prefill("b", TOKENS)
    assert saved_ids(second) == engine.pool.ids("b", [4, 5])
    assert sorted(engine.pool.pins) == sorted(saved_ids(first, second))


def test_what_storage_lost_is_saved_once_more_if_storage_has_recovered(start):
    engine = admitted(start())
    engine.step("r", 0, 4 * BLOCK)
    (partly_lost,) = engine.step("r", 4 * BLOCK, len(TOKENS)).saves
    engine.report(copied=[partly_lost.id], saved=[(partly_lost.id, 1)])
    engine.write(engine.step("r", len(TOKENS), len(TOKENS) + 1).saves)
    engine.planner.on_finished("r", len(TOKENS))
    assert saved_ids(engine.plan()) == engine.pool.ids("r", range(1, 6))


@pytest.mark.parametrize(("in_storage", "first_saved"), [(4, 4), (1, 1)])
def test_a_prefix_that_is_only_in_memory_is_saved_with_what_follows(start, in_storage, first_saved):
    engine = start()
    engine.store(TOKENS, range(in_storage))
    engine.put_in_memory(TOKENS, range(4))
    admitted(engine).wait_for_lookups()
    engine.step("r", 4 * BLOCK, len(TOKENS))
    plan = engine.step("r", len(TOKENS), len(TOKENS) + 1)
    assert saved_ids(plan) == engine.pool.ids("r", range(first_saved, 6))


class TestPins:
    def test_outlive_the_request_until_every_rank_has_copied(self, start):
        engine = start(ranks=2)
        (save,) = engine.prefill("r", TOKENS).saves
        engine.planner.on_finished("r", len(TOKENS))
        engine.report(copied=[save.id])
        assert sorted(engine.pool.pins) == sorted(engine.planner.pins()) == save.run.block_ids
        engine.report(copied=[save.id])
        assert not engine.pool.pins and engine.planner.saves.has_pending
        engine.report(saved=[(save.id, 6)] * 2)
        assert not engine.planner.saves.has_pending

    def test_take_at_most_half_of_the_pool_and_the_rest_waits(self, start):
        engine = start(pool_blocks=8)
        first = engine.prefill("r", TOKENS)
        assert saved_ids(first) == engine.pool.ids("r", range(4))
        engine.write(first.saves)
        second = engine.step("r", len(TOKENS) + 1, len(TOKENS) + 2)
        assert saved_ids(second) == engine.pool.ids("r", [4, 5])

    def test_that_are_lacking_at_the_requests_end_drop_its_blocks(self, start):
        engine = start(pool_blocks=8)
        engine.prefill("r", TOKENS)
        engine.planner.on_finished("r", len(TOKENS))
        assert engine.planner.saves.dropped_blocks == 2

    @pytest.mark.parametrize(
        ("has_finished", "free_blocks", "after_s", "is_cancelled"),
        [(True, 0, 0, True), (False, 0, 0, False), (True, 100, 0, False), (True, 0, 600, False)],
    )
    def test_are_given_up_only_by_a_slow_save_that_keeps_a_request_waiting(
        self, start, monkeypatch, has_finished, free_blocks, after_s, is_cancelled
    ):
        monkeypatch.setattr(saves, "CANCEL_AFTER_S", after_s)
        engine = start()
        (save,) = engine.prefill("r", TOKENS).saves
        if has_finished:
            engine.planner.on_finished("r", len(TOKENS))
        engine.pool.free_blocks = free_blocks
        engine.add("waiting", prompt(3, first_token=999))
        engine.ask("waiting")
        assert engine.plan().cancelled_saves == ([save.id] if is_cancelled else [])
        assert engine.pool.pins  # a worker may still be copying

    def test_on_a_window_are_taken_before_its_step_and_dropped_at_a_preemption(self, start):
        engine = admitted(start(full(), window(1, 2)))
        assert not engine.step("r", 0, 3 * BLOCK).saves
        assert sorted(engine.pool.pins) == engine.pool.ids("r", range(3), group=1)
        engine.planner.on_preempted("r")
        assert not engine.pool.pins and not engine.plan().saves

    @pytest.mark.parametrize("seed", range(10))
    @pytest.mark.parametrize("chunk_blocks", [1, 4])
    def test_are_all_given_back_under_a_random_schedule(self, start, seed, chunk_blocks):
        choose = random.Random(seed)
        groups = full(), window(1, 2), state(2)
        engine = start(*groups, pool_blocks=30, ranks=2, chunk_tokens=chunk_blocks * BLOCK)
        computed, pending, saved = {}, [], 0
        for turn in range(150):
            request_id = choose.choice("abcd")
            at, event = computed.get(request_id), choose.random()
            if at is None:
                engine.add(request_id, prompt(choose.randrange(9), 5, turn % 3), may_load=False)
                engine.admit(request_id)
                computed[request_id] = 0
            elif event < 0.1:
                engine.planner.on_finished(request_id, computed.pop(request_id))
            elif event < 0.2:
                engine.planner.on_preempted(request_id)
                computed[request_id] = 0
            elif event < 0.4 and pending:
                save = pending.pop(choose.randrange(len(pending)))
                stored = choose.randint(0, save.run.blocks)
                engine.report(copied=[save.id] * 2, saved=[(save.id, stored)] * 2)
                saved += 1
            else:
                computed[request_id] = at + choose.choice([1, BLOCK, 40])
                pending += engine.step(request_id, at, computed[request_id]).saves
            assert sorted(engine.pool.pins.elements()) == sorted(engine.planner.pins())
            assert len(engine.pool.pins) <= 15
        for request_id, tokens in computed.items():
            engine.planner.on_finished(request_id, tokens)
        engine.write(pending + engine.plan().saves)
        assert saved and not engine.pool.pins and not engine.planner.active_requests


class TestStates:
    @pytest.mark.parametrize(("stop", "saved"), [(32, [0, 1]), (24, [0])])
    def test_a_state_that_a_step_left_behind_in_mid_block_is_not_saved(self, start, stop, saved):
        engine = admitted(start(state(0)), range(40))
        plans = [engine.step("r", *step) for step in [(0, 16), (16, stop), (stop, 40), (40, 41)]]
        assert saved_ids(*plans) == engine.pool.ids("r", saved)

    @pytest.mark.parametrize(("offset", "saved"), [(6 * BLOCK, [777]), (6 * BLOCK + 1, [])])
    def test_a_checkpoint_is_saved_if_it_ends_a_block(self, start, offset, saved):
        engine = admitted(start(state(0)))
        engine.pool.caches_states = False
        engine.step("r", 0, len(TOKENS), checkpoints=[Checkpoint(0, 777, offset)])
        assert saved_ids(engine.step("r", len(TOKENS), len(TOKENS) + 1)) == saved

    @pytest.mark.parametrize("has_states", [True, False])
    def test_attention_blocks_without_a_state_bring_a_warning(self, start, caplog, has_states):
        engine = start(full(), state(1))
        engine.pool.caches_states = has_states
        engine.prefill("r", TOKENS)
        engine.planner.on_finished("r", len(TOKENS))
        assert ("can never hit" in caplog.text) is not has_states


@pytest.mark.parametrize("has_memory_tier", [True, False])
def test_a_save_that_is_given_up_before_it_is_sent_still_goes_to_memory(
    start, monkeypatch, has_memory_tier
):
    monkeypatch.setattr(WriteBacklog, "excess", lambda _: [0])
    plan = start(has_memory_tier=has_memory_tier).prefill("r", TOKENS)
    assert [save.is_for_memory for save in plan.saves] == [has_memory_tier]
    assert plan.cancelled_saves == ([] if has_memory_tier else [0])
