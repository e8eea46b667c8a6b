"""Lets vLLM's own OffloadingConnector run on a CPU, so that the benchmarks can compare with it."""

import contextlib
import ctypes

from vllm import _custom_ops
from vllm.platforms import current_platform
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.worker.cpu.shm import _EventPlaceholder, _StreamPlaceholder


def copy_batch(sources, targets, sizes, **options):
    for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)


def get_worker_on_any_platform(spec, kv_caches):
    if not spec._worker:
        spec._worker = spec.create_worker(kv_caches)
    return spec._worker


def install():
    _custom_ops.swap_blocks_batch = copy_batch
    CPUOffloadingSpec.get_worker = get_worker_on_any_platform

    # A CPU copy has finished when its call returns, so streams and events have nothing to do.
    platform = type(current_platform)
    platform.Stream = platform.current_stream = _StreamPlaceholder
    platform.stream = staticmethod(contextlib.nullcontext)
    _EventPlaceholder.query = lambda event: True
    _EventPlaceholder.elapsed_time = lambda start, end: 1.0  # Only metrics use this time.
