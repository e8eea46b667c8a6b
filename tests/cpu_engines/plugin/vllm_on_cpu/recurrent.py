"""Sends recurrent layers down their GPU code paths, over torch kernels.

The methods on those paths are left as they are, and looked up at each call, since patches wrap
them.
"""

from vllm.model_executor.layers.mamba import mamba_mixer2, short_conv
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
from vllm.model_executor.models import qwen3_next

from vllm_on_cpu import convolution, gated_delta, mamba2

KERNELS = (
    convolution.causal_conv1d_fn,
    convolution.causal_conv1d_update,
    gated_delta.fla_chunk_gated_delta_rule,
    gated_delta.fused_post_conv_prep,
    gated_delta.fused_recurrent_gated_delta_rule_packed_decode,
    gated_delta.fused_sigmoid_gating_delta_rule_update,
    gated_delta.gather_initial_states,
    gated_delta.scatter_states,
    mamba2.mamba_chunk_scan_combined_varlen,
    mamba2.selective_state_update,
)


def _as_on_a_gpu(layer, *args, **kwargs):
    return layer.forward_cuda(*args, **kwargs)


def _nothing(*args, **kwargs):
    pass


def install():
    for module in (gdn, mamba_mixer2, short_conv):
        for kernel in KERNELS:
            if hasattr(module, kernel.__name__):
                setattr(module, kernel.__name__, kernel)
    short_conv.ShortConv.forward_native = _as_on_a_gpu
    gdn.QwenGatedDeltaNetAttention.forward_cpu = _as_on_a_gpu
    gdn.QwenGatedDeltaNetAttention._warmup_prefill_kernels = _nothing
    mamba_mixer2.MambaMixer2._warmup_ssd_kernels = _nothing
    # It only serves expert balancing, and refuses a model that has no experts.
    qwen3_next.QwenNextMixtureOfExperts.set_moe_parameters = _nothing
