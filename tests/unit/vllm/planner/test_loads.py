"""What the planner has the workers load, and what it does when that fails."""

import pytest

from tests.unit.vllm.planner.engine import BLOCK, full, prompt, saved_ids, state, window
from ucm_adapt.metrics import catalogue
from ucm_adapt.vllm.planner.load.prefetches import PREFETCH_AHEAD
from ucm_adapt.vllm.planner.request_state import RequestStatus

TOKENS = prompt(6)


@pytest.fixture
def stored(start):
    """Like `start`, with the first four blocks of TOKENS stored in every group."""

    def build(*groups, **options):
        engine = start(*groups, **options)
        for group in engine.groups:
            engine.store(TOKENS, range(4), group.index)
        return engine

    return build


def test_a_load_fills_the_requests_own_blocks_after_its_local_hit(stored):
    engine = stored()
    engine.add("r", TOKENS)
    engine.admit("r", local_hit=BLOCK)
    ((run,),) = [load.runs for load in engine.plan().loads]
    assert run.block_ids == engine.pool.ids("r", [1, 2, 3])
    assert run.hashes == engine.hashes(TOKENS)[1:4]
    assert not engine.plan().loads


def test_a_hybrid_loads_only_the_window_and_the_state_at_the_hits_end(stored):
    engine = stored(full(), window(1, 2), state(2))
    engine.add("r", TOKENS)
    engine.admit("r")
    (load,) = engine.plan().loads
    assert [(run.use.depth, len(run.hashes)) for run in load.runs] == [(0, 4), (2, 2), (3, 1)]
    assert load.all_or_nothing


def test_the_status_follows_a_request_through_a_load_and_a_preemption(stored):
    engine = stored()
    engine.add("r", TOKENS)
    assert engine.status("r") is RequestStatus.WAITING
    engine.admit("r")
    assert engine.status("r") is RequestStatus.LOADING
    engine.step("r", 4 * BLOCK, len(TOKENS))
    assert engine.status("r") is RequestStatus.RUNNING
    engine.planner.on_preempted("r")
    assert engine.status("r") is RequestStatus.WAITING


def test_loaded_blocks_are_not_saved_again(stored):
    engine = stored()
    engine.add("r", TOKENS)
    engine.admit("r")
    engine.report(loaded=[("r", {})])
    engine.step("r", 4 * BLOCK, len(TOKENS))
    plan = engine.step("r", len(TOKENS), len(TOKENS) + 1)
    assert saved_ids(plan) == engine.pool.ids("r", [4, 5])


def test_a_failed_load_is_not_tried_again_and_its_blocks_are_saved_anew(stored):
    engine = stored(ranks=2)
    engine.add("r", TOKENS)
    engine.admit("r")
    engine.report(loaded=[("r", {0: 1}), ("r", {0: 1})])
    assert engine.planner.metrics.take()["counts"][catalogue.RECOMPUTED_BLOCKS] == 3
    assert engine.ask("r").tokens == 0
    engine.step("r", BLOCK, len(TOKENS))
    plan = engine.step("r", len(TOKENS), len(TOKENS) + 1)
    assert saved_ids(plan) == engine.pool.ids("r", range(1, 6))


def test_a_local_hit_counts_as_a_use_of_the_stored_blocks(stored):
    engine = stored()
    engine.add("r", TOKENS)
    engine.admit("r", local_hit=4 * BLOCK)
    (touch,) = engine.step("r", 4 * BLOCK, len(TOKENS)).touches
    assert touch.run.hashes == engine.hashes(TOKENS)[:4]


class TestACommonPrefix:
    def three_requests(self, engine):
        for request_id in "abc":
            engine.add(request_id, TOKENS)
        engine.admit("a")
        return engine

    def test_is_loaded_by_the_first_request_alone(self, stored):
        engine = self.three_requests(stored())
        assert engine.ask("b") is None
        engine.step("a", 4 * BLOCK, len(TOKENS))
        assert engine.ask("b", local_hit=4 * BLOCK).tokens == 0

    def test_is_loaded_by_each_request_if_vllm_has_no_prefix_cache(self, stored):
        engine = self.three_requests(stored(has_prefix_cache=False))
        assert engine.ask("b").tokens == 4 * BLOCK

    def test_is_loaded_by_the_next_request_if_the_first_is_aborted(self, stored):
        engine = self.three_requests(stored())
        engine.planner.on_finished("a", 0)
        assert engine.admit("b").tokens == 4 * BLOCK
        assert engine.ask("c") is None

    def test_that_failed_to_load_is_not_waited_for_a_second_time(self, stored):
        engine = self.three_requests(stored())
        assert engine.ask("b") is None and engine.ask("c") is None
        engine.report(loaded=[("a", {0: 0})])
        engine.admit("b")
        assert engine.ask("c") is not None


class TestPrefetching:
    def test_reads_what_is_neither_in_memory_nor_missing_and_does_so_once(self, stored):
        engine = stored(may_prefetch=True)
        engine.put_in_memory(TOKENS, [0])
        engine.add("r", TOKENS)
        engine.wait_for_lookups()
        (hint,) = engine.plan().prefetches
        assert hint.run.hashes == engine.hashes(TOKENS)[1:4]
        assert not engine.plan().prefetches

    def test_is_only_for_the_front_of_the_queue(self, stored):
        engine = stored(may_prefetch=True)
        ids = [str(place) for place in range(PREFETCH_AHEAD + 1)]
        for request_id in ids:
            engine.add(request_id, TOKENS)
        engine.wait_for_lookups()
        assert [hint.request_id for hint in engine.plan().prefetches] == ids[:-1]
        engine.planner.on_finished(ids[0], 0)
        assert [hint.request_id for hint in engine.plan().prefetches] == ids[-1:]


class TestLayerwise:
    def running(self, engine):
        engine.add("r", TOKENS)
        assert engine.admit("r").layerwise
        (load,) = engine.step("r", 4 * BLOCK, len(TOKENS)).loads
        return load

    def test_is_off_while_any_rank_cannot_do_it(self, stored):
        engine = stored(layerwise=True)
        engine.add("r", TOKENS)
        engine.report(layerwise=[(0, False)])
        assert not engine.ask("r").layerwise
        engine.report(layerwise=[(0, True)])
        assert engine.ask("r").layerwise

    def test_is_not_used_if_only_one_token_is_left_to_compute(self, stored):
        engine = stored(layerwise=True)
        engine.add("r", TOKENS[: 4 * BLOCK + 1])
        assert engine.ask("r")[:2] == (4 * BLOCK, False)

    def test_also_puts_a_state_in_the_block_that_the_step_works_in(self, stored):
        engine = stored(full(), state(1), layerwise=True)
        _, states = self.running(engine).runs
        assert states.block_ids == engine.pool.ids("r", [3, 6], group=1)
        assert states.hashes == [engine.hashes(TOKENS)[3]] * 2

    def test_keeps_other_requests_off_its_blocks_until_its_pass_ends(self, stored):
        engine = stored(layerwise=True)
        self.running(engine)
        guard = engine.planner.layerwise_guard
        assert guard.must_wait("same prefix", TOKENS, local_hit=2 * BLOCK)
        assert not guard.must_wait("another", prompt(6, first_token=999), local_hit=2 * BLOCK)
        assert guard.end_step({"r": 1}, invalid_blocks=set()) == []
        assert not guard.must_wait("same prefix", TOKENS, local_hit=2 * BLOCK)

    def test_that_fails_has_its_blocks_evicted_from_the_prefix_cache(self, stored):
        engine = stored(layerwise=True)
        (run,) = self.running(engine).runs
        guard, invalid = engine.planner.layerwise_guard, {run.block_ids[2], 777}
        assert guard.end_step({"r": 1}, invalid) == ["r"]
        assert invalid == {777}
        guard.evict_blocks("r")
        assert engine.pool.evicted == set(run.block_ids)

    def test_pins_its_blocks_until_every_rank_has_reported(self, stored):
        engine = stored(layerwise=True, ranks=2)
        (run,) = self.running(engine).runs
        engine.report(loaded=[("r", {})])
        assert sorted(engine.pool.pins) == run.block_ids
        engine.report(loaded=[("r", {})])
        assert not engine.pool.pins


def test_the_blocks_of_a_stalled_copy_outlive_their_request(stored):
    engine = stored()
    engine.add("r", TOKENS)
    engine.admit("r")
    at_risk = engine.pool.ids("r", [2, 3])
    engine.report(loaded=[("r", {0: 2})], stalled=[("r", at_risk)])
    engine.planner.on_finished("r", 0)
    assert sorted(engine.pool.pins) == sorted(engine.planner.pins()) == at_risk
    engine.report(stall_ended=[at_risk])
    assert not engine.pool.pins
