"""The two kernels with which DFlash and DSpark drafts turn the target's states into their keys."""

import types

import torch
import wrapt


def rms_norm(output, states, weight, epsilon):
    """A weight with two dimensions has a row for each layer, which is the states' first."""
    if weight.dim() == 2:
        weight = weight.view(len(weight), *[1] * (states.dim() - 2), -1)
    output.copy_(torch.nn.functional.rms_norm(states, states.shape[-1:], eps=epsilon) * weight)


def rotary_embedding(positions, query, key, head_size, cos_sin_cache, is_neox):
    assert key is None and cos_sin_cache.shape[-1] == head_size
    cos, sin = cos_sin_cache[positions, None].chunk(2, -1)
    heads = query.view(len(positions), -1, head_size)
    first, second = heads.chunk(2, -1) if is_neox else (heads[..., ::2], heads[..., 1::2])
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin


def _scratch(*tensors):
    return [torch.empty(shape, dtype=dtype) for shape, dtype in tensors]


def _install(module):
    module.ops = types.SimpleNamespace(rms_norm=rms_norm, rotary_embedding=rotary_embedding)


def _install_for_kimi(module):
    """Also has each layer write its own latents, in place of one kernel that writes them all."""
    _install(module)
    module.K3DSparkModel._has_uniform_block_layout = lambda self, layers: False
    module.current_workspace_manager = lambda: types.SimpleNamespace(get_simultaneous=_scratch)


def register():
    wrapt.register_post_import_hook(_install_for_kimi, "vllm.models.kimi_k3.nvidia.dspark_mla")
    wrapt.register_post_import_hook(_install, "vllm.model_executor.models.qwen3_dflash")
