"""The store on the stand-in CUDA driver. store/tests/devices/cuda tests the driver's failures."""

import gc
import weakref

import pytest

from tests.gpu.conformance import HASHES, LAYOUTS, PARTITION, Conformance, load, stored
from tests.gpu.stand_in import StandInBuffer, driver
from tests.waiting import until
from ucm_adapt.store import Device, Outcome, Store, StoreConfig


@pytest.fixture
def new_buffer():
    driver().StandInReset(13000)
    yield StandInBuffer
    driver().StandInHeal()
    assert driver().StandInViolation() == b""


class TestEachPath(Conformance):
    @pytest.fixture(params=["auto", "plain", "batch", "kernel"])
    def device(self, request, new_buffer):
        return Device.cuda(0, copy=request.param)


def test_a_tier_that_cannot_all_be_pinned_still_serves_and_says_so(new_buffer, caplog):
    device = Device.cuda(0)
    driver().StandInLimitPinning(256 << 20, 300 << 20)
    with Store(StoreConfig([], store_pipeline="Cache", cache_buffer_capacity_gb=1)) as store:
        target = stored(store, new_buffer, device, LAYOUTS["ragged"])
        assert (device.pinned_bytes, device.pageable_bytes) == (256 << 20, 768 << 20)
        assert load(store, target, [0]) == [Outcome.OK]
    assert "pinned only 256 of 1024 MiB" in caplog.text


def test_memory_that_a_stalled_copy_may_write_to_is_never_freed(new_buffer, tmp_path):
    device = Device.cuda(0, copy="batch", timeout=0.5)
    with Store(StoreConfig([tmp_path], store_pipeline="Posix", io_buffer_mb=8)) as store:
        target = stored(store, new_buffer, device, LAYOUTS["ragged"])
        driver().StandInHang(b"cuMemcpyBatchAsync")
        task = store.load(PARTITION, HASHES[:1], target.memory, [3])
        assert task.wait() and task.stalled() == [0] and not task.released()
    owner = weakref.ref(target.buffer)
    del store, task, target
    gc.collect()
    assert owner() is not None
    driver().StandInHeal()
    until(lambda: driver().StandInQueuedCopies() == 0)
