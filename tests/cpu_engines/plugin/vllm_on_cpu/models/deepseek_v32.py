"""Runs DeepSeek V3.2 and GLM-5 on the classes that each release uses under CUDA."""

import torch
import wrapt

from vllm_on_cpu import cuda_classes

_PACKAGE = "vllm.models.deepseek_v32"


def _export_cuda_classes(package):
    classes = {
        "DeepseekV32ForCausalLM": "model:DeepseekV32ForCausalLM",
        "GlmMoeDsaForCausalLM": "model:DeepseekV32ForCausalLM",
        "DeepseekV32MTP": "mtp:DeepseekV32MTP",
    }
    cuda_classes.export(package, classes)


def _replace_indexer(module):
    from vllm_on_cpu.indexed import indexer

    indexer.install(module)


def _replace_fused_kernels(module):
    from vllm_on_cpu.indexed import fused

    torch.cuda.is_current_stream_capturing = lambda: False
    for name in ("fused_norm_rope", "fused_q", "sparse_attn_indexer", "fused_eh_norm"):
        if name in vars(module):
            setattr(module, name, getattr(fused, name))


def register():
    wrapt.register_post_import_hook(_replace_indexer, "vllm.model_executor.models.deepseek_v2")
    wrapt.register_post_import_hook(_export_cuda_classes, _PACKAGE)
    for module in ("attention", "nvidia.mtp"):
        wrapt.register_post_import_hook(_replace_fused_kernels, f"{_PACKAGE}.{module}")
