"""A stand-in for the allocator behind sleep mode: addresses stay, and the KV cache is lost."""

from unittest import mock

import torch


class Allocator:
    """Weights survive at every level, so a test need not load them again."""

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
    """The worker asserts that free memory did not shrink, which other processes can make it do."""
    return mock.patch("torch.accelerator.get_memory_info", lambda *device: (0, 0))
