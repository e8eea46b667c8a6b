"""Runs DeepSeek V4 and V4.1 on the classes that each release uses under CUDA.

Those classes declare the caches, load the weights and run the layers in turn. V4.1's also decide
what a replay may write. The arithmetic is in `vllm_on_cpu.compressed`.
"""

from unittest import mock

import wrapt

from vllm_on_cpu import cuda_classes

_V4, _V41 = "vllm.models.deepseek_v4", "vllm.models.deepseek_v41"


def _export_cuda_classes(package):
    classes = {
        "DeepseekV4ForCausalLM": "model:DeepseekV4ForCausalLM",
        "DeepSeekV4MTP": "mtp:DeepSeekV4MTP",
    }
    cuda_classes.export(package, classes)


def _build_for_a_cpu(wrapped, instance, args, kwargs):
    """Builds a model without CUDA's streams, and gives each of its caches our metadata."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    from vllm_on_cpu.compressed import zeroing
    from vllm_on_cpu.compressed.metadata import Builder

    zeroing.install()
    with mock.patch("torch.cuda.Stream"), mock.patch("torch.cuda.Event"):
        wrapped(*args, **kwargs)
    for layer in instance.modules():
        if isinstance(layer, AttentionLayerBase):
            layer.get_attn_backend().get_builder_cls = staticmethod(lambda: Builder)


def _skip_choice_of_kernel(module):
    module.compute_fp8_einsum_recipe = lambda *args: (None, None)


def _replace_stream_kernels(module):
    from vllm_on_cpu.compressed import decoder

    module.mhc_post_tilelang = decoder.add_to_streams
    module.hc_head_fused_kernel_tilelang = module.hc_collapse_triton = decoder.join_streams


def _replace_v4(module):
    from vllm_on_cpu.compressed import decoder

    _replace_stream_kernels(module)
    module.DeepseekV4DecoderLayer.forward = decoder.forward_v4
    wrapt.wrap_function_wrapper(module, "DeepseekV4Model.__init__", _build_for_a_cpu)


def _replace_draft(module):
    _replace_stream_kernels(module)
    wrapt.wrap_function_wrapper(module, "DeepSeekV4MultiTokenPredictor.__init__", _build_for_a_cpu)


def _replace_v41(module):
    from vllm_on_cpu.compressed import decoder

    _replace_stream_kernels(module)
    module.DeepseekV4DecoderLayer.forward = decoder.forward_v41
    module.DeepseekV4DecoderLayer.write_kv = decoder.write_v41
    wrapt.wrap_function_wrapper(module, "DeepseekV4Model.__init__", _build_for_a_cpu)


def _pass_on_replay_starts(module):
    """vLLM tells only builders of this class where each request's replay starts."""
    from vllm_on_cpu.compressed.metadata import Builder

    module.DeepseekSparseSWAMetadataBuilder = Builder


def register():
    wrapt.register_post_import_hook(_export_cuda_classes, _V4)
    wrapt.register_post_import_hook(_skip_choice_of_kernel, f"{_V4}.nvidia.ops.o_proj")
    wrapt.register_post_import_hook(_replace_v4, f"{_V4}.nvidia.model")
    wrapt.register_post_import_hook(_replace_draft, f"{_V4}.nvidia.mtp")
    wrapt.register_post_import_hook(_replace_v41, f"{_V41}.nvidia.model")
    wrapt.register_post_import_hook(_pass_on_replay_starts, f"{_V41}.nvidia.model_state")
