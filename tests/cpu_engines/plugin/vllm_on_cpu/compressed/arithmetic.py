"""Applies vLLM's layers in float64.

In float32, a token's values would depend a little on the size of its batch, and that can tip their
rounding to fp8 or the indexer's choice. A hit would then differ from an uncached run by chance.
"""

import torch


def linear(layer, values):
    return values.double() @ layer.weight.double().T


def normed(values, norm=None):
    values = values.double()
    values = values * (values.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return values if norm is None else values * norm.weight


def rotated(values, rope, positions, direction=1):
    """Rotates the pairs among the last channels of `[tokens, ..., channels]`."""
    table = rope.cos_sin_cache[positions].double()
    cos, sin = table.view(len(table), *[1] * (values.dim() - 2), table.shape[1]).chunk(2, dim=-1)
    plain, rotary = values.tensor_split([-table.shape[1]], dim=-1)
    pairs = torch.complex(rotary[..., ::2], rotary[..., 1::2]) * torch.complex(cos, direction * sin)
    return torch.cat([plain, torch.view_as_real(pairs).flatten(-2)], dim=-1)
