"""Lets vLLM's own OffloadingConnector run on a CPU, so that the benchmarks can compare with it.

vLLM asks a platform's `DeviceRuntime` for its copies, and has no such runtime for a CPU.
"""

import ctypes
import time

import numpy as np
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory


class MemmoveStream(CopyStream):
    """A copy has ended when `submit` returns, so there is never anything to wait for."""

    def submit(self, batch, num_ops):
        started = time.perf_counter()
        columns = (batch.dst_ptrs, batch.src_ptrs, batch.sizes)
        for copy in zip(*(column[:num_ops].tolist() for column in columns), strict=True):
            ctypes.memmove(*copy)
        self._seconds = time.perf_counter() - started

    def elapsed_seconds(self):
        return self._seconds

    def done(self):
        return True

    def _do_nothing(self, *arguments):
        pass

    wait_for = wait_for_compute = make_compute_wait = synchronize = abort = _do_nothing


class MemmoveEngine(CopyEngine):
    def __init__(self, device_to_cpu):
        self.device_to_cpu = device_to_cpu

    def new_stream(self):
        return MemmoveStream()

    def new_batch(self, num_ops):
        return CopyBatch(*np.zeros((3, num_ops), np.uint64))


class CpuRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, *, device_to_cpu, **options):
        return MemmoveEngine(device_to_cpu)


def install():
    DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, CpuRuntime.__name__)
