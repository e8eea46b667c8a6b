"""Stands in for what vLLM's extensible KV cache needs of a GPU: virtual memory and memory sizes.

The engine starts in the release's own order. It reserves address space, warms up on a few blocks,
commits the final size, rebuilds the tensor views, and only then builds the connector. Touching
memory that is not committed causes a segmentation fault.
"""

import contextlib
import ctypes
import mmap
from unittest import mock

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.utils.extensible_tensor import ExtensibleTensor
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu_worker import Worker

from vllm_on_cpu.worker import TestWorker

FREE_BYTES = 8 << 30

_libc = ctypes.CDLL(None)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.madvise.argtypes = _libc.mprotect.argtypes


class HostDriver:
    """Implements vLLM's `VmmDriver` with anonymous host mappings."""

    def __init__(self):
        self._reservations = []  # Never freed, because tensors can outlive their engine.

    def granularity(self, device_index):
        return mmap.PAGESIZE

    def reserve(self, size):
        self._reservations.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(self._reservations[-1]))
        self.unmap(address, size)
        return address

    def set_access(self, address, size, device_index):
        assert _libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE) == 0

    def unmap(self, address, size):
        assert _libc.madvise(address, size, mmap.MADV_DONTNEED) == 0
        assert _libc.mprotect(address, size, 0) == 0

    def _needs_nothing(self, *args):
        """Do nothing, because the kernel provides host pages when they are first touched."""

    ensure_context = create = map = release = free_reserved = _needs_nothing


_driver = HostDriver()


def _bytes_at(address, size, device_index):
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


class HostTensor(ExtensibleTensor):
    """An `ExtensibleTensor` in host memory. vLLM's class accepts only a CUDA device."""

    device = torch.device("cpu")

    def __init__(self, size, device, **options):
        super().__init__(size, torch.device("cuda", 0), **options)


class ExtensibleWorker(TestWorker):
    """A test worker that allows the extensible KV cache, and warms up as a GPU worker does."""

    init_free_memory = requested_memory = FREE_BYTES

    def extensible_kv_cache_unsupported_reason(self):
        return None

    def compile_or_warm_up_model(self):
        return Worker.compile_or_warm_up_model(self)


def _resolve_as_on_cuda(config, resolve=VllmConfig._resolve_extensible_kv_cache):
    with (
        mock.patch.object(type(current_platform), "is_cuda_alike", lambda self: True),
        mock.patch.object(config.cache_config, "kv_cache_memory_bytes", None),
    ):
        resolve(config)


def _top_k_top_p(logits, k, p, **hints):
    """Apply top-k and top-p in torch. Warm-up uses both, and the CUDA wheel has no CPU kernel."""
    return apply_top_k_top_p_pytorch(logits, k, p)


def _two_thirds(kv_cache, *args, **kwargs):
    """Stand in for measuring free memory: after warm-up, fewer blocks fit than were reserved."""
    return kv_cache.capacity_blocks * 2 // 3


@contextlib.contextmanager
def standing_in():
    """Install the stand-ins for an in-process engine, and yield the arguments that it needs."""
    cache, worker = "vllm.v1.worker.extensible_kv_cache", "vllm.v1.worker.gpu_worker"
    replacements = {
        "vllm.config.VllmConfig._resolve_extensible_kv_cache": _resolve_as_on_cuda,
        "vllm.utils.extensible_tensor.get_vmm_driver": lambda: _driver,
        "vllm.utils.extensible_tensor.uint8_tensor_from_ptr": _bytes_at,
        f"{cache}.ExtensibleTensor": HostTensor,
        f"{cache}.device_memory_info": lambda device: (FREE_BYTES, FREE_BYTES),
        f"{worker}.measure_kv_cache_blocks": _two_thirds,
        f"{worker}.kernel_warmup": lambda worker: None,  # It only tunes CUDA kernels.
        "vllm.v1.worker.gpu.sample.sampler.apply_top_k_top_p": _top_k_top_p,
        "torch.accelerator.current_device_index": lambda: 0,
        "torch.accelerator.synchronize": lambda *device: None,
        "torch.accelerator.memory_stats": lambda *device: {},
        "torch.accelerator.reset_peak_memory_stats": lambda *device: None,
    }
    with contextlib.ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        yield {"worker_cls": f"{__name__}.ExtensibleWorker"}
