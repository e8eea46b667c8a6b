"""The connector's worker side on KV that only the (stand-in) CUDA driver can reach."""

import types

import pytest
import torch

from tests.block_files import files_of, flip_a_byte
from tests.engines.harness import BLOCK
from tests.engines.oracle import prompt
from tests.gpu.stand_in import StandInBuffer, driver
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
            # Heads outermost, as FlashInfer can have them: a block has a fragment for each.
            layer = flat.view(like.transpose(0, 1).shape).transpose(0, 1)
            made[name] = layer.as_subclass(OnStandIn)
            made[name].buffer = buffer
        return made

    stream = types.SimpleNamespace(cuda_stream=StandInBuffer.stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    driver().StandInReset(13000)
    yield tensors
    assert driver().StandInViolation() == b""


@pytest.mark.parametrize("cuda_copy", ["auto", "plain", "batch"])
def test_gpu_blocks_hit_after_a_restart_and_damage_is_recomputed(start, store, on_gpu, cuda_copy):
    options = {"tensors": on_gpu, "cuda_copy": cuda_copy, "ranks": 2, "async_scheduling": True}
    start(**options).answer(PROMPT, 3)
    assert start(**options).answer(PROMPT, 3).given == 6 * BLOCK
    flip_a_byte(files_of(store, PROMPT, BLOCK, shard=1)[2])
    assert start(**options).answer(PROMPT, 3).given == 2 * BLOCK
    assert (driver().StandInCalls(b"cuMemcpyBatchAsync") == 0) is (cuda_copy == "plain")


def test_a_save_waits_for_compute_that_is_still_queued_on_the_gpu(start, on_gpu):
    engine = start(tensors=on_gpu)
    engine.run_until(engine.add(PROMPT).request.is_finished)
    for tensor in engine.ranks[0].tensors.values():
        tensor.buffer.compute(tensor.buffer.read())
        tensor.zero_()
    engine.drain()
    assert start(tensors=on_gpu).answer(PROMPT).given == 6 * BLOCK


def test_a_failed_gpu_copy_is_recomputed(start, on_gpu, caplog):
    start(tensors=on_gpu).answer(PROMPT)
    engine = start(tensors=on_gpu)
    driver().StandInFail(b"cuMemcpyBatchAsync", 2)
    assert engine.answer(PROMPT).given < 6 * BLOCK
    assert "cuMemcpyBatchAsync failed" in caplog.text


def test_a_failed_self_test_stops_the_start(start, on_gpu):
    driver().StandInCorrupt(b"cuMemcpyBatchAsync")
    with pytest.raises(UnsupportedError, match="cuda_copy set to auto: the self-test of batch"):
        start(tensors=on_gpu)
