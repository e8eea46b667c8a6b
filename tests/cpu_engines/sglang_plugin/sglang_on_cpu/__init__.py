"""Lets SGLang's CUDA wheel run on a CPU, with its own scheduler, caches and host pools."""

import sgl_kernel
import torch
import wrapt

from sglang_on_cpu import (
    context_parallel,
    convolution,
    fp8_kv,
    host_copies,
    transfer_engine,
    unpinned,
)

_SRT = "sglang.srt."
# Every hybrid or vision model imports modules that look these operators up, even if the model
# never calls them.
_OPERATORS = (
    *("fused_sigmoid_gating_delta_rule_update_cpu", "fused_gdn_gating_cpu"),
    "flash_attn_varlen_func",
)


def install():
    """The plugin's entry point, which SGLang calls in each of its processes."""
    for name in _OPERATORS:
        setattr(torch.ops.sgl_kernel, name, getattr(sgl_kernel, name))
    for module, adapt in {
        "mem_cache.pool_host.common": _register_nothing,
        "mem_cache.pool_host.base": _pin_nothing,
        "mem_cache.pool_host.mha": host_copies.lend_to,
        "mem_cache.pool_host.mla": host_copies.lend_to,
        "mem_cache.pool_host.mamba": host_copies.lend_to,
        "mem_cache.kv_cache_configurator": fp8_kv.lend_to,
        "lora.layers": unpinned.lend_to,
        "lora.backend.torch_backend": unpinned.lend_to,
        "models.deepseek_v2": _attend_to_latents,
        "layers.attention.torch_native_backend": context_parallel.lend_to,
        "distributed.device_communicators.mooncake_transfer_engine": transfer_engine.lend_to,
        "models.lfm2": convolution.lend_to,
        "layers.rotary_embedding.factory": _take_any_rope,
    }.items():
        wrapt.register_post_import_hook(adapt, _SRT + module)


def _register_nothing(common):
    """Skip the registration of host pools with CUDA."""
    common._cuda_host_register = common._cuda_host_unregister = lambda *_, **__: None


def _pin_nothing(base):
    """Have host pools allocate ordinary memory, since pinned memory needs a GPU."""
    base.HostKVCache.pin_memory = property(lambda _: False, lambda *_: None)


def _attend_to_latents(model):
    """Make MLA always attend in the latent space, in prefill too.

    SGLang's torch backend reads even a prompt's own keys from the KV cache, and for MLA that cache
    holds only latents.
    """
    model.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: (
        model.AttnForwardMethod.MLA
    )
    context_parallel.keep_out_of(model)


def _take_any_rope(factory):
    """Use the general RoPE factory, because SGLang's CPU factory supports only scaled kinds."""
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
