"""Lets SGLang's CUDA wheel run on a CPU, with its own scheduler, caches and host pools."""

import sgl_kernel
import torch
import wrapt

from sglang_on_cpu import convolution, host_copies, unpinned

_SRT = "sglang.srt."
# Modules that every hybrid or vision model imports look these up, whether or not it calls them.
_OPERATORS = (
    *("fused_sigmoid_gating_delta_rule_update_cpu", "fused_gdn_gating_cpu"),
    "flash_attn_varlen_func",
)


def install():
    """SGLang calls this in each of its processes."""
    for name in _OPERATORS:
        setattr(torch.ops.sgl_kernel, name, getattr(sgl_kernel, name))
    for module, adapt in {
        "mem_cache.pool_host.common": _register_nothing,
        "mem_cache.pool_host.base": _pin_nothing,
        "mem_cache.pool_host.mha": host_copies.lend_to,
        "mem_cache.pool_host.mla": host_copies.lend_to,
        "mem_cache.pool_host.mamba": host_copies.lend_to,
        "lora.layers": unpinned.lend_to,
        "lora.backend.torch_backend": unpinned.lend_to,
        "models.deepseek_v2": _attend_to_latents,
        "models.lfm2": convolution.lend_to,
        "layers.rotary_embedding.factory": _take_any_rope,
    }.items():
        wrapt.register_post_import_hook(adapt, _SRT + module)


def _register_nothing(common):
    common._cuda_host_register = common._cuda_host_unregister = lambda *_, **__: None


def _pin_nothing(base):
    base.HostKVCache.pin_memory = property(lambda _: False, lambda *_: None)


def _attend_to_latents(model):
    """torch's attention reads even a prompt's own keys from the cache, which has only latents."""
    model.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: (
        model.AttnForwardMethod.MLA
    )


def _take_any_rope(factory):
    """The CPU's own factory knows only scaled kinds."""
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
