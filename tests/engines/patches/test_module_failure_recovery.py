"""Tests vLLM with and without each patch of the `failure_recovery` module.

A release outside a patch's range has to pass without that patch.
"""

import contextlib
import errno
import multiprocessing
from pathlib import Path

import pytest
from vllm.config import KVTransferConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import RequestStatus

from tests.block_files import block_files, flip_a_byte
from tests.cpu_engines.in_process import in_process
from tests.engines.support.harness import BLOCK, is_needed, patches, ucm
from tests.engines.support.llm import generate, running_llm, settle
from tests.engines.support.oracle import WrongKV, prompt
from ucm_adapt.errors import ConfigError, UnsupportedError


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_a_load_is_not_stranded_behind_a_request_that_does_not_fit(start, patched, policy):
    stored = prompt(5 * BLOCK + 1)
    start().answer(stored)
    engine = start(blocks=20, changes={"scheduler_config.policy": policy})
    with patches(without=[] if patched else ["stranded_loads"]):
        # The large request comes first, but its lookup is slow, so the small one takes blocks.
        engine.lookup_faults.inject("stat", delay_ms=1000)
        large = engine.add(prompt(17 * BLOCK, seed=1))
        engine.run_until(lambda: engine.lookup_faults.calls("stat"))
        engine.lookup_faults.heal()
        engine.ranks[0].faults.inject("read", hang=True)
        small = engine.add(stored)
        engine.run_until(lambda: engine.used_blocks)
        assert (engine.used_blocks, large.computed_tokens) == (5, 0)
        engine.await_lookups()
        engine.heal()

        if patched or not is_needed("failure_recovery", "stranded_loads"):
            engine.drain()
            assert small.cached_tokens == 5 * BLOCK
        else:
            engine.run_until(lambda: engine.scheduler.finished_recving_kv_req_ids)
            for _ in range(50):
                engine.step()
            assert small.computed_tokens == large.computed_tokens == 0


@pytest.mark.usefixtures("patched")
def test_the_room_kept_for_a_failed_load_does_not_strand_the_request_before_it(start):
    prompts = prompt(14 * BLOCK + 1, seed=1), prompt(5 * BLOCK + 1)
    for tokens in prompts:
        start().answer(tokens)
    engine = start(blocks=20, store_pipeline="Posix")
    engine.lookup_faults.inject("stat", delay_ms=1000)
    large = engine.add(prompts[0])
    engine.run_until(lambda: engine.lookup_faults.calls("stat"))
    engine.lookup_faults.heal()
    engine.ranks[0].faults.inject("read", hang=True)
    small = engine.add(prompts[1])
    engine.run_until(lambda: engine.used_blocks)
    assert engine.used_blocks == 5
    # When the small one's load fails, it has no room to compute in.
    pool = engine.scheduler.kv_cache_manager.block_pool
    others = pool.get_new_blocks(pool.get_num_free_blocks())
    engine.await_lookups()
    engine.ranks[0].faults.inject("read", error=errno.EIO)
    engine.run_until(lambda: small.request.status == RequestStatus.WAITING)
    engine.heal()
    pool.free_blocks(others)
    engine.drain()
    assert (small.cached_tokens, large.cached_tokens) == (0, 14 * BLOCK)


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("kind", ["window only"])
def test_a_failed_load_that_needs_more_room_does_not_strand_a_sound_one(start, store):
    prompts = [prompt(12 * BLOCK + 1, seed) for seed in range(2)]
    start().answer(prompts[0])
    doomed = block_files(store)
    start().answer(prompts[1])
    for path in doomed:
        flip_a_byte(path)
    engine = start(blocks=16, store_pipeline="Posix")
    engine.ranks[0].faults.inject("read", hang=True)
    jobs = list(map(engine.add, prompts))
    engine.await_lookups()
    engine.run_until(lambda: engine.used_blocks == 8)  # a window for each
    engine.scheduler.set_pause_state(PauseState.PAUSED_ALL)  # so that neither load ends first
    engine.heal()
    engine.run_until(lambda: len(engine.scheduler.finished_recving_kv_req_ids) == 2)
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.drain()
    assert [job.cached_tokens for job in jobs] == [0, 12 * BLOCK]


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize(("kind", "fault"), [("gated delta", ValueError), ("window only", WrongKV)])
def test_a_hybrids_failed_load_is_recomputed(start, store, template, patched, fault):
    tokens = prompt(8 * template.block_size + 5)
    fails = not patched and is_needed("failure_recovery", "hybrid_invalid_blocks")
    with patches(without=[] if patched else ["hybrid_invalid_blocks"]):
        start().answer(tokens)
        engine = start()
        engine.ranks[0].faults.inject("read", error=errno.EIO)
        with pytest.raises(fault) if fails else contextlib.nullcontext():
            assert engine.answer(tokens).cached_tokens == 0


@pytest.mark.parametrize("kind", ["gated delta"])
def test_a_hybrid_is_refused_unpatched_where_it_could_not_recover(start):
    needed = is_needed("failure_recovery", "hybrid_invalid_blocks")
    with (
        pytest.raises(UnsupportedError, match="ENABLE_UCM") if needed else contextlib.nullcontext()
    ):
        assert start().answer(prompt(5)).computed_tokens == 5


@pytest.mark.parametrize("patched", [True, False])
def test_a_failed_layerwise_load_gives_no_wrong_token_only_with_its_patch(
    start, monkeypatch, patched
):
    tokens = prompt(4 * BLOCK + 5)
    # The patch ends a deferred request's wait, so without the patch we must not defer it.
    if not patched:
        monkeypatch.setattr("ucm_adapt.vllm.scheduler.deferrals.note_answer", lambda *_, **__: None)
    with patches(without=[] if patched else ["spoiled_passes"]):
        start().answer(tokens)
        engine = start(use_layerwise=True, async_scheduling=True)
        engine.ranks[0].faults.inject("read", error=errno.EIO)
        job = engine.add(tokens, 4)
        engine.run_until(lambda: job.request.num_output_tokens)
    preempts_by_itself = hasattr(job.request, "has_failed_kv_load")
    assert (job.tokens == job.sequence.tokens[: len(job.tokens)]) is (patched or preempts_by_itself)


@pytest.mark.parametrize("patched", [True, False])
@pytest.mark.parametrize("kind", ["gated delta"])
def test_a_hybrid_survives_a_failed_layerwise_load_only_with_that_patch(start, template, patched):
    tokens = prompt(4 * template.block_size + 5)
    with patches(without=[] if patched else ["spoiled_passes"]):
        start().answer(tokens)
        engine = start(use_layerwise=True, async_scheduling=True)
        engine.ranks[0].faults.inject("read", error=errno.EIO)
        # Without the patch, a release either raises or emits a token that the harness finds wrong.
        failures = (ValueError, RuntimeError, AssertionError)
        with contextlib.nullcontext() if patched else pytest.raises(failures):
            job = engine.answer(tokens, 4)
    if patched:
        assert job.request.num_preemptions == 1


@pytest.mark.full
@pytest.mark.parametrize("patched", [True, False])
def test_a_pipeline_recovers_from_a_layerwise_load(model, store, monkeypatch, patched):
    needed = is_needed("failure_recovery", "spoiled_placeholders")
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0" if needed else "1")
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    hangs = needed and not patched
    if hangs:
        monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "5")
    cleanup_dist_env_and_memory()
    tokens = prompt(4 * BLOCK + 5)
    config = KVTransferConfig(**ucm(store, store_pipeline="Posix", use_layerwise=True))
    launch = {"pipeline_parallel_size": 2, "async_scheduling": True, "block_size": BLOCK}
    with (
        patches(without=[] if patched else ["spoiled_placeholders"]),
        in_process(model, kv_transfer_config=config, **launch) as llm,
    ):
        expected = generate(llm, tokens, 4)
        settle(llm)
        assert llm.reset_prefix_cache()
        for path in block_files(store):
            flip_a_byte(path)
        with pytest.raises(TimeoutError) if hangs else contextlib.nullcontext():
            assert generate(llm, tokens, 4).matches(expected)


@pytest.mark.parametrize("patched", [True, False])
def test_a_failed_start_stops_its_workers_only_with_its_patch(model, store, monkeypatch, patched):
    # The scheduler side refuses a directory in which it does not see the workers' markers.
    monkeypatch.setattr(
        "ucm_adapt.store.markers.collect_markers", lambda config, marks: list(marks)
    )
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    cleanup_dist_env_and_memory()  # or the worker would inherit this process's groups
    shared_memory = set(Path("/dev/shm").iterdir())
    with (
        patches(without=[] if patched else ["startup_cleanup"]),
        pytest.raises(ConfigError, match="cannot see") as failed,
        running_llm(model, store, distributed_executor_backend="mp"),
    ):
        pass
    workers = [each for each in multiprocessing.active_children() if "Worker" in each.name]
    left = set(Path("/dev/shm").glob("psm_*")) - shared_memory
    for entry in failed.traceback:
        if isinstance(core := entry.locals.get("self"), EngineCore):
            core.model_executor.shutdown()
    assert (not workers, not left) == (patched, patched)
