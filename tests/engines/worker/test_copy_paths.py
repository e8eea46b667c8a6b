"""Real engines hit through torch's copy path, and in spite of faults in the CUDA driver."""

import logging

import pytest

from tests.engines.support.llm import running_llm
from tests.engines.support.oracle import prompt
from tests.gpu.stand_in import driver, each_call, says_so
from tests.scenarios import restart
from tests.scenarios.asking import BLOCK, hit, save
from tests.waiting import until
from ucm_adapt.devices import open_device

STORED, NEW = prompt(70), prompt(70, seed=1)
SETTINGS = {"cache_buffer_capacity_gb": 0.01}


@pytest.fixture
def on_stand_in(monkeypatch):
    """The model computes in host memory, which the stand-in driver takes for its GPU's."""

    def adopt_and_open(tensors, *arguments):
        for storage in (tensor.untyped_storage() for tensor in tensors):
            driver().StandInAdopt(storage.data_ptr(), storage.nbytes())
        return open_device(tensors, *arguments)

    monkeypatch.setattr("ucm_adapt.vllm.worker.kv_cache.open_device", adopt_and_open)
    monkeypatch.setattr("ucm_adapt.devices.selection.is_nvidia", lambda device: True)
    driver().StandInReset(13000)
    yield driver()
    driver().StandInHeal()
    until(lambda: driver().StandInQueuedCopies() == 0)
    assert driver().StandInViolation() == b""


def hits_after_saving(engine):
    """Saves a new prompt, empties vLLM's prefix cache, and returns the blocks that then load."""
    assert engine.correct_hits(NEW) == 0
    assert engine.llm.reset_prefix_cache()
    return engine.correct_hits(NEW)


@pytest.mark.full
@pytest.mark.parametrize("call", each_call())
def test_an_engine_starts_and_hits_with_any_driver_call_broken(
    model, store, on_stand_in, caplog, call
):
    on_stand_in.StandInBreak(call.encode())
    with running_llm(model, store, SETTINGS) as engine:
        assert hits_after_saving(engine) == 4
    assert says_so(call, [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING])


@pytest.mark.parametrize(
    ("call", "path", "instead"),
    [
        ("cuMemcpyBatchAsync", "batch", "plain|kernel"),
        pytest.param("cuMemcpyHtoDAsync", "plain", "torch", marks=pytest.mark.full),
    ],
)
def test_an_engine_goes_past_a_path_that_returns_wrong_bytes(
    model, store, on_stand_in, call, path, instead
):
    on_stand_in.StandInCorrupt(call.encode())
    with running_llm(model, store, SETTINGS) as engine:
        assert hits_after_saving(engine) == 4
    log = "\n".join(engine.log)
    assert f"the self-test of {path} copies failed: it got other bytes back" in log
    assert any(f", {name} copies" in log for name in instead.split("|"))


def test_an_engine_answers_past_a_copy_that_never_ends(model, store, on_stand_in):
    settings = SETTINGS | {"cuda_copy": "batch", "copy_timeout_ms": 1000}
    with running_llm(model, store, settings) as engine:
        assert hits_after_saving(engine) == 4
        assert engine.llm.reset_prefix_cache()
        on_stand_in.StandInHang(b"cuMemcpyBatchAsync")
        for tokens in (NEW, STORED, NEW):
            engine.correct_hits(tokens)
        assert any("has not ended after 1000 ms" in line for line in engine.log)
        on_stand_in.StandInHeal()
        until(lambda: on_stand_in.StandInQueuedCopies() == 0)
        # These are local hits, which show that the late copy has not damaged vLLM's prefix cache.
        for tokens in (NEW, STORED):
            engine.correct_hits(tokens)


@pytest.mark.full
def test_a_server_hits_after_a_restart_through_torchs_copies(launch, model, store):
    with launch(model, store, cuda_copy="torch") as cold:
        save(cold, model, store, restart.PLAIN)
    with launch(model, store, cuda_copy="torch") as restarted:
        assert hit(restarted, model, restart.PLAIN) == 3 * BLOCK
    assert "cpu, torch copies" in cold.log and "cpu, torch copies" in restarted.log
