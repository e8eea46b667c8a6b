"""The two kernels with which DFlash and DSpark drafts turn the target's states into their keys."""

import types

import torch
import wrapt


def rms_norm(output, states, weight, epsilon):
    """A weight with two dimensions has a row for each layer, which is the states' first."""
    if weight.dim() == 2:
        weight = weight[:, None, None]
    output.copy_(torch.nn.functional.rms_norm(states, states.shape[-1:], eps=epsilon) * weight)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    assert key is None and is_neox and cos_sin_cache.shape[-1] == head_size
    cos, sin = cos_sin_cache[positions, None].chunk(2, -1)
    heads = query.view(len(positions), -1, head_size)
    first, second = heads.chunk(2, -1)
    heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def _install(module):
    module.ops = types.SimpleNamespace(rms_norm=rms_norm, rotary_embedding=rotary_embedding)


def register():
    wrapt.register_post_import_hook(_install, "vllm.model_executor.models.qwen3_dflash")
