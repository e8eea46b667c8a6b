"""Lets the oldest vLLM releases read Gemma 4's sizes from a transformers that is newer."""

import inspect

import wrapt


def _restore_head_sizes(convertors):
    """transformers now keeps the sizes of the full-attention layers in `per_layer_config`."""
    if "per_layer_config" not in inspect.getsource(convertors):
        wrapt.register_post_import_hook(_install, "transformers.models.gemma4.configuration_gemma4")


def _install(module):
    config = module.Gemma4TextConfig
    config.allow_global_per_layer_attribute_access = True
    config.global_head_dim = property(lambda self: self.per_layer_config[-1].head_dim)


def register():
    convertors = "vllm.transformers_utils.model_arch_config_convertor"
    wrapt.register_post_import_hook(_restore_head_sizes, convertors)
