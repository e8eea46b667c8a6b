"""The `torch` copy path, beyond what the conformance tests cover."""

import dataclasses
import gc
import random
import subprocess
import sys
import threading

import pytest
import torch

from tests.waiting import until
from ucm_adapt.devices import TorchDevice, copy_paths, current_stream, open_device, torch_stream
from ucm_adapt.devices.torch_pages import Storages
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.store import Fragment, Memory, Outcome, Partition, Store, StoreConfig, Use

PARTITION, HASH = Partition(bytes(16)), bytes(32)
CONFIG = StoreConfig([], store_pipeline="Cache", cache_buffer_capacity_gb=0.1)


def noise(size, device):
    return torch.randint(256, (size,), dtype=torch.uint8, device=device)


class TwoSlots:
    """A KV cache of two slots. A block is saved from the first, and loaded into the second."""

    def __init__(self, store, accelerator, size=4096, **options):
        self.store, self.kv = store, noise(2 * size, accelerator).view(2, size)
        device = TorchDevice([self.kv], **options)
        self.memory = Memory([[Fragment(self.kv.data_ptr(), size, size)]], 2, self.kv, device)

    def save(self):
        return self._start(self.store.dump, 0)

    def load(self):
        return self._start(self.store.load, 1)

    def _start(self, move, slot):
        return move(PARTITION, [HASH], self.memory, [slot], stream=current_stream(self.kv.device))


def outcome(task):
    assert task.wait()
    return task.outcomes()[0]


@pytest.fixture
def store():
    with Store(CONFIG) as store:
        yield store


def test_a_block_that_lies_in_several_gaps_of_the_memory_tier_comes_back_whole(accelerator):
    size, count = 16 << 10, 32
    config = dataclasses.replace(CONFIG, cache_buffer_capacity_gb=size * count / 2**30)
    with Store(config) as store:
        small, large = (TwoSlots(store, accelerator, each) for each in (size, 5 * size + 12))
        store.prepare(small.memory)
        store.cache_changes()  # The first call starts the record.
        hashes = [bytes([number + 1]) * 32 for number in range(count)]
        # Every other block is used again, so no two of those that are evicted are neighbours.
        for move, slot, some in ((store.dump, 0, hashes), (store.load, 1, hashes[::2])):
            for one in some:
                task = move(PARTITION, [one], small.memory, [slot], use=Use.now())
                assert outcome(task) is Outcome.OK
        store.cache_changes()
        assert (outcome(large.save()), outcome(large.load())) == (Outcome.OK, Outcome.OK)
        assert large.kv[0].equal(large.kv[1])
        evicted = {name for _, name, has_entered in store.cache_changes() if not has_entered}
        assert set() != evicted <= set(hashes[1::2])


@pytest.mark.parametrize("seed", range(40))
def test_pages_of_any_size_and_spacing_move_and_nothing_else_does(accelerator, seed):
    rng = random.Random(seed)
    tensors = [noise(1 << 16, accelerator) for _ in range(3)]
    tensors.sort(key=torch.Tensor.data_ptr)
    unit = rng.choice([1, 2, 256, 258, 512])
    size, step = unit * rng.randint(1, 4), unit * rng.randint(4, 6)
    pages = [
        (tensor, at)
        for tensor, first in zip(tensors, rng.choices([0, 1, 4], k=3), strict=True)
        for at in sorted(rng.sample(range(first, (1 << 16) - size, step), rng.randint(1, 5)))
    ]
    addresses = [tensor.data_ptr() + at for tensor, at in pages]
    staged = noise(len(pages) * size + 4, accelerator)[rng.choice([1, 4]) :][: len(pages) * size]
    storages = Storages([tensor[8:].view(torch.float16) for tensor in tensors])

    storages.copy(False, addresses, size, staged)
    assert staged.equal(torch.cat([tensor[at : at + size] for tensor, at in pages]))
    before = torch.cat(tensors)
    storages.copy(True, addresses, size, staged.bitwise_not_())
    assert staged.equal(torch.cat([tensor[at : at + size] for tensor, at in pages]))
    assert (torch.cat(tensors) != before).sum() == len(staged)


def test_a_block_larger_than_the_staging_buffer_moves_into_inference_tensors(store, accelerator):
    with torch.inference_mode():
        slots = TwoSlots(store, accelerator, 2 * torch_stream.STAGING_BYTES + 5)
    assert outcome(slots.save()) is outcome(slots.load()) is Outcome.OK
    assert slots.kv[0].equal(slots.kv[1])


def test_memory_outside_the_devices_tensors_fails_a_transfer_with_that_cause(store, accelerator):
    slots, outside = TwoSlots(store, accelerator), noise(64, accelerator)
    parts = [[Fragment(outside.data_ptr(), 32, 32)]]
    slots.memory = Memory(parts, 2, outside, slots.memory.device)
    task = slots.save()
    assert outcome(task) is Outcome.FAILED
    assert "in none of the device's tensors" in task.error()


def test_a_copy_waits_for_the_streams_event(store, accelerator, monkeypatch):
    slots, computed = TwoSlots(store, accelerator), threading.Event()
    with monkeypatch.context() as patch:
        late = type("Late", (), {"record": lambda *_: None, "query": lambda _: computed.is_set()})
        patch.setattr(torch.get_device_module(accelerator), "Event", iter([late()]).__next__)
        fence = slots.memory.device.record_fence(current_stream(accelerator))
    monkeypatch.setattr(slots.memory.device, "record_fence", lambda stream: fence)
    task = slots.save()
    assert not task.wait(0.2)
    computed.set()
    assert outcome(task) is Outcome.OK


def test_a_copy_that_never_ends_stalls_and_later_ones_fail_at_once(store, accelerator, monkeypatch):
    slots, healed = TwoSlots(store, accelerator, timeout=1), threading.Event()
    assert outcome(slots.save()) is Outcome.OK
    monkeypatch.setattr(torch_stream, "wait_for", lambda *_: healed.wait())
    stalled = slots.load()
    assert outcome(stalled) is Outcome.FAILED and stalled.stalled() == [0]
    later = slots.load()
    assert outcome(later) is Outcome.FAILED and later.released()
    monkeypatch.undo()
    healed.set()
    until(stalled.released)
    assert outcome(slots.load()) is Outcome.OK


def test_the_self_test_catches_wrong_bytes(accelerator, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "index_copy_", lambda *_: None)
    with pytest.raises(UnsupportedError, match="self-test of torch copies failed: it got other"):
        TorchDevice([noise(8, accelerator)])


def test_a_devices_threads_end_when_it_is_collected(accelerator):
    gc.collect()
    before = set(threading.enumerate())
    device = TorchDevice([noise(8, accelerator)], streams=3)
    assert len(set(threading.enumerate()) - before) == 4
    del device
    until(lambda: set(threading.enumerate()) <= before)


@pytest.mark.parametrize("copies_end", [True, False])
def test_a_process_can_exit_in_the_middle_of_copies(accelerator, copies_end):
    program = (
        "from tests.gpu.test_torch_device import *\n"
        f"slots = TwoSlots(Store(CONFIG), torch.device('{accelerator}'), 1 << 20)\n"
        "slots.save().wait()\n"
        "fence = slots.memory.device.record_fence(current_stream(slots.kv.device))\n"
        "slots.memory.device.record_fence = lambda stream: fence\n"
        f"if not {copies_end}: torch.get_device_module(slots.kv.device).Event.query = lambda _: 0\n"
        "tasks = [slots.load() for _ in range(5000)]\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)


def test_an_amd_gpu_goes_straight_to_torch_and_refuses_the_drivers_paths(monkeypatch):
    class OnAmd(torch.Tensor):
        device = torch.device("cuda", 0)

    monkeypatch.setattr(torch.version, "hip", "7.0")
    tensors = [torch.zeros(8).as_subclass(OnAmd)]
    assert copy_paths(OnAmd.device) == ("auto", "torch")
    assert str(open_device(tensors, CONFIG)) == "cuda:0, torch copies"
    with pytest.raises(UnsupportedError, match="batch needs an NVIDIA GPU"):
        open_device(tensors, StoreConfig([], store_pipeline="Cache", cuda_copy="batch"))
