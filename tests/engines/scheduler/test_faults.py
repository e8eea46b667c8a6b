"""Whatever storage does, every request ends with the right KV, and no block leaks."""

import errno

import pytest
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from tests.block_files import block_files, files_of, flip_a_byte, truncate, zero_the_file
from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.oracle import prompt
from ucm_adapt.store import Outcome, State

PROMPT = prompt(6 * BLOCK + 5)
SMALL_BUFFERS = {"cache_buffer_capacity_gb": 1 / 1024}
QUICK_HEALTH = {"health_check_interval_s": 0.01, "health_check_timeout_s": 0.3}


def is_loading(job):
    return job.request.status == RequestStatus.WAITING_FOR_REMOTE_KVS


@pytest.mark.parametrize("damage", [flip_a_byte, zero_the_file, truncate])
@pytest.mark.parametrize("block", [0, 3])
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_damaged_block_is_recomputed_counted_and_written_again(
    start, store, caplog, damage, block, prefix_caching
):
    start().answer(PROMPT)
    damage(files_of(store, PROMPT, BLOCK)[block])
    engine = start(prefix_caching=prefix_caching)
    assert engine.answer(PROMPT, 3).cached_tokens == block * BLOCK
    assert engine.ranks[0].transfers.load_counts[Outcome.DAMAGED] == 1
    assert "1 damaged" in caplog.text
    assert start().answer(PROMPT).cached_tokens == 6 * BLOCK


def test_a_block_evicted_between_lookup_and_load_is_recomputed(start, store):
    start().answer(PROMPT)
    engine = start()
    job = engine.add(PROMPT)
    engine.await_lookups()
    files_of(store, PROMPT, BLOCK)[4].unlink()
    engine.drain()
    assert job.cached_tokens == 4 * BLOCK
    assert engine.ranks[0].transfers.load_counts[Outcome.MISSING] == 1


def test_a_load_that_fails_while_lookups_still_hit_is_tried_once(start):
    start().answer(PROMPT)
    engine = start()
    engine.ranks[0].faults.inject("read", error=errno.EIO)
    assert engine.answer(PROMPT).cached_tokens == 0
    assert engine.ranks[0].faults.calls("read") == 6


def test_requests_behind_a_failed_load_do_not_take_turns_to_fail(start):
    start().answer(PROMPT)
    engine = start(prefix_caching=True, timeout_ms=200)
    engine.ranks[0].faults.inject("read", hang=True)
    jobs = [engine.add(PROMPT) for _ in range(10)]
    engine.drain()
    assert sum(job.computed_tokens for job in jobs) < 2 * len(PROMPT) + 10 * BLOCK


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_all_ranks_keep_only_what_the_worst_rank_loaded(start, store, async_scheduling):
    start(ranks=2).answer(PROMPT)
    flip_a_byte(files_of(store, PROMPT, BLOCK, shard=0)[4])
    flip_a_byte(files_of(store, PROMPT, BLOCK, shard=1)[2])
    engine = start(ranks=2, async_scheduling=async_scheduling)
    engine.ranks[1].faults.inject("read", delay_ms=30)
    assert engine.answer(PROMPT, 3).cached_tokens == 2 * BLOCK
    assert start(ranks=2).answer(PROMPT).cached_tokens == 6 * BLOCK


def test_a_block_that_lacks_one_shard_does_not_hit(start, store):
    start(ranks=2).answer(PROMPT)
    files_of(store, PROMPT, BLOCK, shard=1)[3].unlink()
    engine = start(ranks=2)
    assert engine.answer(PROMPT).cached_tokens == 3 * BLOCK
    assert engine.ranks[1].transfers.load_counts == {Outcome.OK: 3}


def test_a_request_aborted_during_its_lookup_leaves_nothing(start):
    engine = start()
    engine.lookup_faults.inject("stat", hang=True)
    job = engine.add(PROMPT)
    engine.step()
    engine.abort(job)
    engine.drain()
    assert job.computed_tokens == 0
    assert not engine.scheduler.connector._scheduler.planner._requests


@pytest.mark.parametrize("ending", ["abort", "deadline"])
def test_a_late_read_never_lands_in_reused_blocks(start, ending):
    start().answer(PROMPT)
    engine = start(blocks=12, timeout_ms=300 if ending == "deadline" else 60_000)
    disk = engine.ranks[0].faults
    disk.inject("read", hang=True)
    job = engine.add(PROMPT)
    engine.run_until(lambda: is_loading(job))
    if ending == "abort":
        engine.abort(job)
    engine.drain()

    next_job = engine.add(prompt(8 * BLOCK, seed=1), 40)
    engine.run_until(lambda: next_job.computed_tokens)
    disk.heal()
    engine.run_until(lambda: disk.calls("close") >= 6)
    engine.drain()


def test_other_requests_run_while_one_waits_for_storage(start):
    start().answer(PROMPT)
    engine = start()
    engine.ranks[0].faults.inject("read", hang=True)
    waiting, other = engine.add(PROMPT), engine.add(prompt(40, seed=1), 20)
    engine.run_until(other.request.is_finished)
    assert is_loading(waiting)
    engine.heal()
    engine.drain()
    assert waiting.cached_tokens == 6 * BLOCK


def test_a_lookup_past_its_deadline_is_a_miss(start, caplog):
    start().answer(PROMPT)
    engine = start(lookup_timeout_ms=50)
    engine.lookup_faults.inject("stat", hang=True)
    assert engine.answer(PROMPT).cached_tokens == 0
    assert "lookup_timeout_ms" in caplog.text


def test_a_stuck_mount_costs_hits_until_it_comes_back_by_itself(start, caplog):
    start().answer(PROMPT)
    engine = start(timeout_ms=600_000, store_health=QUICK_HEALTH, store_pipeline="Posix")
    stores = [engine.scheduler.connector._store, engine.ranks[0].connector._store]
    caught = engine.add(PROMPT)
    engine.await_lookups()
    for faults in engine.faults:
        faults.inject("*", hang=True)
    engine.drain()
    assert caught.cached_tokens == 0
    engine.run_until(lambda: all(store.health().state is State.STALLED for store in stores))
    assert engine.answer(PROMPT).cached_tokens == 0
    assert "storage is not answering" in caplog.text

    engine.heal()
    engine.run_until(lambda: all(store.health().state is State.OK for store in stores))
    assert engine.answer(PROMPT).cached_tokens == 6 * BLOCK


def test_shutdown_does_not_wait_for_a_stuck_mount(start):
    engine = start(timeout_ms=2_000_000_000, store_health={"enabled": False})
    rank = engine.ranks[0]
    rank.faults.inject("*", hang=True)
    engine.add(PROMPT)
    engine.run_until(lambda: rank.faults.calls("stat"))
    rank.connector.shutdown()
    assert all(task.count(Outcome.CANCELLED) for task in rank.transfers._saves.tasks())


def test_a_full_disk_drops_saves_and_still_serves_hits(start, caplog):
    start().answer(PROMPT[: 3 * BLOCK])
    engine = start()
    engine.ranks[0].faults.inject("write", error=errno.ENOSPC)
    assert engine.answer(PROMPT).cached_tokens == 3 * BLOCK
    assert "3 failed" in caplog.text and "No space left on device" in caplog.text


def test_saves_finish_and_free_their_blocks_once_the_engine_is_idle(start, store):
    engine = start()
    engine.ranks[0].faults.inject("write", delay_ms=100)
    job = engine.add(PROMPT)
    engine.run_until(job.request.is_finished)
    assert engine.scheduler.has_requests() and engine.used_blocks == 6
    engine.drain()
    assert len(block_files(store)) == 6


@pytest.mark.parametrize("waiter", ["bypasses the cache", "has loaded"])
def test_a_stuck_save_gives_its_blocks_to_any_request_that_needs_them(start, waiter):
    large = prompt(50 * BLOCK, seed=1)
    start().answer(large[: 2 * BLOCK])
    engine = start(blocks=60, timeout_ms=600_000, **SMALL_BUFFERS)
    disk = engine.ranks[0].faults
    disk.inject("write", hang=True)
    if waiter == "has loaded":
        disk.inject("read", hang=True)
        job = engine.add(large)
        engine.run_until(lambda: is_loading(job))
    engine.run_until(engine.add(prompt(28 * BLOCK)).request.is_finished)
    if waiter == "has loaded":
        disk.inject("read")
    else:
        job = engine.add(large, lora_request=LoRARequest("adapter", 1, "/adapter"))
    engine.run_until(job.request.is_finished)
    assert engine.ranks[0].transfers.save_counts[Outcome.CANCELLED] == 28


def test_an_unreadable_block_is_written_again(start):
    start().answer(PROMPT)
    engine = start()
    engine.ranks[0].faults.inject("read", error=errno.EIO)
    engine.answer(PROMPT)
    assert engine.ranks[0].faults.calls("rename") == 6


def test_slow_storage_drops_saves_rather_than_hold_up_requests(start, store):
    engine = start(blocks=60, timeout_ms=600_000, **SMALL_BUFFERS)
    rank = engine.ranks[0]
    rank.faults.inject("write", hang=True)
    # Each prompt needs more than half of the pool, which is the most that saves can pin.
    prompts = [prompt(40 * BLOCK + 1, seed) for seed in range(4)]
    jobs = [engine.add(tokens) for tokens in prompts]
    engine.await_lookups()
    engine.run_until(lambda: all(job.request.is_finished() for job in jobs))
    assert engine.used_blocks <= 30
    assert rank.transfers.save_counts[Outcome.CANCELLED] > 0
    assert engine.scheduler.connector._scheduler.planner.saves.dropped_blocks > 0
    engine.heal()
    engine.drain()
    assert start().answer(prompts[-1]).cached_tokens == 30 * BLOCK


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_a_request_preempted_during_its_save_stores_nothing_overwritten(start, async_scheduling):
    engine = start(blocks=48, async_scheduling=async_scheduling, **SMALL_BUFFERS)
    # There are buffers for 21 blocks, so the other blocks are still waiting to be copied at the
    # preemption.
    engine.ranks[0].faults.inject("write", hang=True)
    jobs = [engine.add(prompt(15 * BLOCK, seed), 3 * BLOCK) for seed in range(3)]
    engine.run_until(lambda: any(job.request.num_preemptions for job in jobs))
    for _ in range(10):
        engine.step()
    engine.heal()
    engine.drain()
    restarted = start()
    assert sum(restarted.answer(job.tokens).cached_tokens for job in jobs) >= 15 * BLOCK


def test_a_preempted_request_resumes_from_its_own_saves(start):
    engine = start(blocks=14)
    jobs = [engine.add(prompt(3 * BLOCK, seed), 9 * BLOCK) for seed in range(2)]
    engine.await_lookups()
    engine.drain()
    assert jobs[1].request.num_preemptions > 0
    assert engine.ranks[0].transfers.load_counts[Outcome.OK] >= 3


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("prefix_caching", [False, True])
def test_waiting_loads_and_a_request_that_does_not_fit_all_finish(start, prefix_caching):
    stored = [prompt(5 * BLOCK + 1, seed) for seed in range(8)]
    warm = start()
    for tokens in stored:
        warm.answer(tokens)
    engine = start(blocks=20, prefix_caching=prefix_caching)
    engine.ranks[0].faults.inject("read", delay_ms=5)
    engine.lookup_faults.inject("stat", delay_ms=1)
    jobs = [engine.add(tokens, 20) for tokens in stored[:4]]
    engine.add(prompt(17 * BLOCK, seed=99), 20)
    jobs += [engine.add(tokens, 20) for tokens in stored[4:]]
    engine.drain()
    assert {job.cached_tokens for job in jobs} == {5 * BLOCK}


@pytest.mark.usefixtures("patched")
def test_the_child_that_is_not_chosen_loads_and_reports_nothing(start, two_children, tmp_path):
    start().answer(PROMPT[: 4 * BLOCK])
    start(kv_transfer=ucm(tmp_path / "second")).answer(PROMPT[: 2 * BLOCK])
    engine = start(kv_transfer=two_children)
    assert engine.answer(PROMPT).cached_tokens == 4 * BLOCK
    chosen, other = (child._worker.transfers for child in engine.ranks[0].connector._connectors)
    assert chosen.load_counts == {Outcome.OK: 4} and not other.load_counts
    assert start(kv_transfer=ucm(tmp_path / "second")).answer(PROMPT).cached_tokens == 6 * BLOCK


@pytest.mark.usefixtures("patched")
def test_a_childs_failed_load_is_recomputed_too(start, store, two_children):
    start().answer(PROMPT)
    flip_a_byte(files_of(store, PROMPT, BLOCK)[1])
    assert start(kv_transfer=two_children).answer(PROMPT).cached_tokens == BLOCK


@pytest.mark.usefixtures("patched")
def test_blocks_that_another_child_has_yet_to_load_are_not_saved(start, two_children, tmp_path):
    start().answer(PROMPT)
    engine = start(kv_transfer=two_children)
    engine.ranks[0].faults.inject("read", hang=True)
    job = engine.add(PROMPT)
    engine.run_until(lambda: is_loading(job))
    engine.abort(job)
    engine.drain()
    assert not block_files(tmp_path / "second")


def test_a_reset_drops_pending_saves_and_keeps_stored_blocks(start):
    engine = start(timeout_ms=600_000)
    engine.answer(PROMPT)
    engine.ranks[0].faults.inject("write", hang=True)
    job = engine.add(prompt(3 * BLOCK, seed=1))
    engine.run_until(job.request.is_finished)
    assert engine.scheduler.reset_connector_cache()
    assert engine.answer(PROMPT).cached_tokens == 6 * BLOCK
