"""Lets SGLang's CUDA wheel run on a CPU, with its own scheduler, caches and host pools."""

import sgl_kernel
import torch
import wrapt

from sglang_on_cpu import (
    byte_oracle,
    context_parallel,
    convolution,
    dflash,
    fp8_kv,
    gemma,
    host_copies,
    indexer,
    minimax,
    paged_attention,
    speculation,
    transfer_engine,
    unpinned,
)

_SRT = "sglang.srt."
_KERNELS = "sglang.kernels.ops."
# Every hybrid or vision model imports modules that look these operators up, even if the model
# never calls them.
_OPERATORS = (
    *("fused_sigmoid_gating_delta_rule_update_cpu", "fused_gdn_gating_cpu"),
    "flash_attn_varlen_func",
    *gemma.OPERATORS,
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
        "mem_cache.pool_host.dsa": host_copies.lend_to,
        "mem_cache.memory_pool_host": host_copies.lend_to,
        "arg_groups.attention_hook": paged_attention.keep_name,
        "layers.attention.intel_amx_backend": paged_attention.lend_to,
        "arg_groups.model_hook": indexer.ask_no_gpu,
        "layers.attention.dsa.dsa_indexer": indexer.lend_to,
        "layers.attention.minimax_sparse": minimax.lend_to,
        "layers.attention.minimax_sparse_backend": minimax.lend_to,
        "models.gemma4_causal": gemma.lend_to,
        "models.registry": byte_oracle.register,
        "mem_cache.allocation": speculation.lend_to,
        "speculative.eagle_utils": speculation.lend_to,
        "speculative.eagle_worker_common": speculation.lend_to,
        "models.dflash": dflash.keep_float32,
        "arg_groups.speculative_hook": dflash.allow_on_a_cpu,
        "speculative.draft_worker_common": dflash.allow_our_backend,
        "speculative.dflash_worker_v2": dflash.lend_to,
        "mem_cache.kv_cache_configurator": fp8_kv.lend_to,
        "lora.layers": unpinned.lend_to,
        "lora.backend.torch_backend": unpinned.lend_to,
        "models.deepseek_v2": _attend_to_latents,
        "layers.attention.torch_native_backend": context_parallel.lend_to,
        "distributed.parallel_state": context_parallel.allow_on_a_cpu,
        "model_executor.runner.eager_runner": context_parallel.gather_without_a_stream,
        "distributed.device_communicators.mooncake_transfer_engine": transfer_engine.lend_to,
        "disaggregation.mooncake.conn": _send_indices_without_events,
        "models.lfm2": convolution.lend_to,
        "layers.rotary_embedding.factory": _take_any_rope,
    }.items():
        wrapt.register_post_import_hook(adapt, _SRT + module)
    for module in (
        "speculative.cache_locs",
        "speculative.eagle",
        "speculative.spec_tree",
        "kvcache.cache_move",
    ):
        wrapt.register_post_import_hook(speculation.lend_to, _KERNELS + module)


def _register_nothing(common):
    """Skip the registration of host pools with CUDA."""
    common._cuda_host_register = common._cuda_host_unregister = lambda *_, **__: None


def _pin_nothing(base):
    """Have host pools allocate ordinary memory, since pinned memory needs a GPU."""
    base.HostKVCache.pin_memory = property(lambda _: False, lambda *_: None)


def _send_indices_without_events(mooncake):
    """Have a prefill server pass page indices as an array, since a tensor needs a CUDA event."""
    mooncake.MooncakeKVSender.supports_host_tensor_indices = False


def _attend_to_latents(model):
    """Make MLA always attend in the latent space, in prefill too.

    SGLang's torch backend reads even a prompt's own keys from the KV cache, and for MLA that cache
    holds only latents.
    """
    model.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: (
        model.AttnForwardMethod.MLA
    )
    context_parallel.keep_out_of(model)
    speculation.keep_draft_layer_dense(model)


def _take_any_rope(factory):
    """Use the general RoPE factory, because SGLang's CPU factory supports only scaled kinds."""
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])
