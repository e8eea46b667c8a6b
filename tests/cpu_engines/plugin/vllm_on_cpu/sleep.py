"""Stands in for sleep mode's allocator. Tensors keep their addresses, but the KV cache is lost."""

from unittest import mock

import torch


class Allocator:
    """Overwrites the KV cache. Weights survive at any sleep level, so tests need no reload."""

    def __init__(self, layers):
        self._layers = layers

    def sleep(self, *args, **kwargs):
        for layer in self._layers.values():
            cache = getattr(layer, "kv_cache", ())
            for tensor in [cache] if isinstance(cache, torch.Tensor) else cache:
                tensor.untyped_storage().fill_(0xFF)

    def wake_up(self, tags=None):
        pass


def standing_in(config):
    allocator = Allocator(config.compilation_config.static_forward_context)
    return mock.patch("vllm.device_allocator.get_mem_allocator_instance", lambda: allocator)


def steady_memory():
    """Report a constant amount of free memory.

    vLLM's worker asserts that free memory did not shrink while it went to sleep, and other
    processes on the host can break that assertion.
    """
    return mock.patch("torch.accelerator.get_memory_info", lambda *device: (0, 0))
