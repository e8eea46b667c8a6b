"""Ignores `pin_memory` in the SGLang modules that ask for pinned memory even on a CPU."""

import torch
import wrapt


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


class _Torch(wrapt.ObjectProxy):
    """The torch module, except that its tensor constructors ignore `pin_memory`."""

    tensor, empty, zeros = (
        staticmethod(_unpinned(make)) for make in (torch.tensor, torch.empty, torch.zeros)
    )


def lend_to(module):
    """Replace the name `torch` in `module`, and make `Tensor.pin_memory` do nothing."""
    module.torch = _Torch(torch)
    torch.Tensor.pin_memory = lambda tensor: tensor
