"""torch, for the modules that ask it for pinned memory on any device."""

import torch
import wrapt


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


class _Torch(wrapt.ObjectProxy):
    tensor, empty, zeros = (
        staticmethod(_unpinned(make)) for make in (torch.tensor, torch.empty, torch.zeros)
    )


def lend_to(module):
    module.torch = _Torch(torch)
    torch.Tensor.pin_memory = lambda tensor: tensor
