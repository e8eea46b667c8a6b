"""Makes recurrent layers take their GPU code paths, with torch functions in place of the kernels.

The layers' methods on those paths are not replaced. They are looked up at each call, because
ucm-adapt's patches wrap them.
"""

import torch
from vllm.model_executor.layers.mamba import mamba_mixer2, short_conv
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
from vllm.model_executor.models import qwen3_next
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.workspace import init_workspace_manager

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
    # Copy a state as one tile, because Triton's interpreter runs the tiles one after another.
    mamba_utils._TEMPORAL_TILES = 1
    # This method is only for expert load balancing, and raises on a model that has no experts.
    qwen3_next.QwenNextMixtureOfExperts.set_moe_parameters = _nothing


def export_checkpoints(config):
    """Let a prefill step save the state at a block boundary that it runs past, as on a GPU.

    vLLM's scheduler then does not end the step at that boundary. Mamba2 layers already do this on
    any platform.
    """
    for layer in config.compilation_config.static_forward_context.values():
        if hasattr(layer, "_forward_triton_prefill_with_checkpoints"):
            init_workspace_manager(torch.device("cpu"))
            # A GPU's alignment of 64 tokens would skip some boundaries of the tests' small blocks.
            layer._checkpoint_alignment = 16
            layer._max_num_batched_tokens = config.scheduler_config.max_num_batched_tokens
            layer._checkpoint_exporter = gdn.MambaPrefillCheckpointExporter(
                state_len=layer.conv_kernel_size - 1
            )
        elif isinstance(layer, short_conv.ShortConv) and hasattr(layer, "_checkpoint_exporter"):
            layer.get_cache_checkpoint_alignment = lambda: 1
