"""Runs Mistral Large 4 on its classes for CUDA. vLLM turns their fused kernels off by itself."""

import importlib.util
import sys
from unittest import mock

import wrapt

from vllm_on_cpu import cuda_classes


def _export_cuda_classes(family):
    """The model's package is made without running its code, which refuses a CPU."""
    spec = importlib.util.find_spec(f"{family.__name__}.mistral_large4")
    family.mistral_large4 = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    classes = {"MistralLarge4ForCausalLM": "model:MistralLarge4ForCausalLM"}
    cuda_classes.export(family.mistral_large4, classes)


def _replace_indexer(module):
    from vllm_on_cpu.indexed import fused, indexer

    indexer.install(module)
    module.fused_indexer_q_rope_quant = fused.fused_indexer_q_rope_quant


def _build_without_events(module):
    """The layer and its indexer use CUDA events to overlap their work, which here runs in order."""
    layer = module.MistralMLAAttention
    layer.__init__ = mock.patch("torch.cuda.Event", mock.Mock)(layer.__init__)


def register():
    wrapt.register_post_import_hook(_export_cuda_classes, "vllm.models.mistral")
    wrapt.register_post_import_hook(_replace_indexer, "vllm.models.mistral.nvidia.indexer")
    wrapt.register_post_import_hook(_build_without_events, "vllm.models.mistral.nvidia.attention")
