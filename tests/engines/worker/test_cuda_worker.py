"""The worker side loads and saves KV that only the stand-in CUDA driver can reach."""

import logging
import types

import pytest
import torch

from tests.block_files import files_of, flip_a_byte
from tests.engines.support.harness import BLOCK, ucm
from tests.engines.support.oracle import prompt
from tests.gpu.stand_in import StandInBuffer, driver, each_call, says_so
from tests.waiting import until
from ucm_adapt.errors import UnsupportedError

PROMPT = prompt(6 * BLOCK + 5)


class OnStandIn(torch.Tensor):
    """Tells the connector a device address, while torch and the oracle use the bytes behind it."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("cuda", 0)

    def data_ptr(self):
        return self.buffer.address


@pytest.fixture
def on_gpu(template, monkeypatch):
    def tensors():
        made = {}
        for name, like in template.tensors.items():
            buffer = StandInBuffer(like.numel() * like.element_size())
            flat = torch.frombuffer(buffer.bytes, dtype=like.dtype).fill_(torch.nan)
            # The heads are outermost, as FlashInfer can have them, so a block has one fragment for
            # each head.
            layer = flat.view(like.transpose(0, 1).shape).transpose(0, 1)
            made[name] = layer.as_subclass(OnStandIn)
            made[name].buffer = buffer
        return made

    stream = types.SimpleNamespace(cuda_stream=StandInBuffer.stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    driver().StandInReset(13000)
    yield tensors
    driver().StandInHeal()
    until(lambda: driver().StandInQueuedCopies() == 0)
    assert driver().StandInViolation() == b""


@pytest.mark.parametrize("cuda_copy", ["auto", "plain", "batch", "torch"])
def test_gpu_blocks_hit_after_a_restart_and_damage_is_recomputed(start, store, on_gpu, cuda_copy):
    options = {"tensors": on_gpu, "cuda_copy": cuda_copy, "ranks": 2, "async_scheduling": True}
    start(**options).answer(PROMPT, 3)
    assert start(**options).answer(PROMPT, 3).cached_tokens == 6 * BLOCK
    flip_a_byte(files_of(store, PROMPT, BLOCK, shard=1)[2])
    assert start(**options).answer(PROMPT, 3).cached_tokens == 2 * BLOCK
    assert (driver().StandInCalls(b"cuMemcpyBatchAsync") == 0) is (cuda_copy in ("plain", "torch"))


def test_a_save_waits_for_compute_that_is_still_queued_on_the_gpu(start, on_gpu):
    engine = start(tensors=on_gpu)
    engine.run_until(engine.add(PROMPT).request.is_finished)
    for tensor in engine.ranks[0].tensors.values():
        tensor.buffer.compute(tensor.buffer.read())
        tensor.zero_()
    engine.drain()
    assert start(tensors=on_gpu).answer(PROMPT).cached_tokens == 6 * BLOCK


def test_a_failed_gpu_copy_is_recomputed(start, on_gpu, caplog):
    start(tensors=on_gpu).answer(PROMPT)
    engine = start(tensors=on_gpu, cuda_copy="batch")
    driver().StandInFail(b"cuMemcpyBatchAsync", 0)
    assert engine.answer(PROMPT).cached_tokens < 6 * BLOCK
    assert "cuMemcpyBatchAsync failed" in caplog.text


def test_the_calls_that_are_broken_in_turn_are_all_that_the_driver_has(on_gpu):
    assert sorted(each_call()) == sorted(driver().StandInFunctions().decode().split())


# The core set breaks three calls, which fall back to torch, to another copy path and to pageable
# memory.
CORE = {"cuInit", "cuMemcpyBatchAsync", "cuMemHostRegister"}


@pytest.mark.parametrize(
    "call", [c if c in CORE else pytest.param(c, marks=pytest.mark.full) for c in each_call()]
)
def test_the_start_goes_on_with_any_driver_call_broken(start, on_gpu, caplog, call):
    driver().StandInBreak(call.encode())
    start(tensors=on_gpu).answer(PROMPT, 3)
    assert start(tensors=on_gpu).answer(PROMPT, 3).cached_tokens == 6 * BLOCK
    assert says_so(call, [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING])


def test_a_forced_path_that_fails_its_self_test_stops_the_start(start, on_gpu):
    driver().StandInCorrupt(b"cuMemcpyBatchAsync")
    with pytest.raises(UnsupportedError, match="cuda_copy set to batch: the self-test of batch"):
        start(tensors=on_gpu, cuda_copy="batch")


@pytest.fixture
def hanging(start, store, on_gpu, patched):
    """An engine that has the prompt's first block and can load the rest, by copies that hang."""

    def hanging(ranks=1, role="kv_both", use_layerwise=False, **options):
        start(tensors=on_gpu, ranks=ranks).answer(PROMPT)
        config = ucm(store, cuda_copy="batch", copy_timeout_ms=1000, use_layerwise=use_layerwise)
        options |= {"kv_transfer": config | {"kv_role": role}, "use_layerwise": use_layerwise}
        engine = start(tensors=on_gpu, ranks=ranks, blocks=40, prefix_caching=True, **options)
        engine.answer(PROMPT[: BLOCK + 1])
        driver().StandInHang(b"cuMemcpyBatchAsync")
        return engine

    return hanging


def answer_without_draining(engine, tokens):
    job = engine.add(tokens, 3)
    engine.run_until(lambda: job.request.is_finished() and not engine.scheduler.has_requests())
    assert job.tokens == job.sequence.tokens[: len(tokens) + 3]
    return job


def land_late_copies_under_a_full_cache(engine):
    """Lets the stalled copies run while another request uses the free blocks.

    The oracle would notice a late copy into a block that has gone to that request.
    """
    engine.run_until(lambda: not engine.scheduler.has_requests() and not engine.is_mid_step)
    assert engine.used_blocks > 0
    free = engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    job = engine.add(prompt(free * BLOCK - 8, seed=7), 6)
    engine.run_until(lambda: job.computed_tokens > len(job.request.prompt_token_ids))
    driver().StandInHeal()
    until(lambda: driver().StandInQueuedCopies() == 0)
    engine.run_until(job.request.is_finished)
    # The workers report that the copies have ended with some later step.
    until(lambda: answer_without_draining(engine, prompt(3)) and engine.used_blocks == 0)
    engine.drain()


@pytest.mark.parametrize("use_layerwise", [False, True])
@pytest.mark.parametrize(("async_scheduling", "ranks"), [(False, 1), (True, 2)])
def test_a_load_that_never_ends_is_recomputed_elsewhere_and_its_blocks_are_not_reused(
    hanging, caplog, use_layerwise, async_scheduling, ranks
):
    engine = hanging(use_layerwise=use_layerwise, async_scheduling=async_scheduling, ranks=ranks)
    job, tables = engine.add(PROMPT, 3), []

    def has_finished():
        if not job.request.is_finished() and job.request.num_output_tokens:
            tables.extend(
                engine.scheduler.kv_cache_manager.get_block_ids(job.request.request_id)[0]
            )
        return job.request.is_finished()

    engine.run_until(has_finished)
    at_risk = engine.scheduler.connector._scheduler.planner._quarantine.pins()
    assert at_risk and tables and set(tables).isdisjoint(at_risk)
    assert "has not ended after 1000 ms (copy_timeout_ms)" in caplog.text
    land_late_copies_under_a_full_cache(engine)


@pytest.mark.parametrize("use_layerwise", [False, True])
def test_the_blocks_of_an_aborted_request_are_kept_from_reuse_too(hanging, use_layerwise):
    # For any other role, vLLM itself keeps a request's blocks until its last step has ended.
    engine = hanging(use_layerwise=use_layerwise, async_scheduling=True, role="kv_producer")
    job = engine.add(PROMPT, 3)
    engine.run_until(lambda: driver().StandInQueuedCopies() > 0)
    engine.abort(job)
    assert engine.used_blocks >= 5
    land_late_copies_under_a_full_cache(engine)


def test_the_engines_cache_can_be_reset_past_a_load_that_never_ends(hanging):
    answer_without_draining(engine := hanging(), PROMPT)
    assert engine.scheduler.reset_prefix_cache()
    land_late_copies_under_a_full_cache(engine)


def test_a_save_that_never_ends_gives_its_blocks_back_and_stores_nothing(hanging, start, on_gpu):
    other = prompt(4 * BLOCK + 1, seed=1)
    hanging().answer(other)
    driver().StandInHeal()
    until(lambda: driver().StandInQueuedCopies() == 0)
    assert start(tensors=on_gpu).answer(other).cached_tokens == 0
