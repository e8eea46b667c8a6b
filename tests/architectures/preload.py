"""Does slow start-up work once in the parent, so that the forked engines need not repeat it."""

import dataclasses
import gc
import importlib

from triton.runtime import interpreter

_MODULES = (
    "compressed_tensors",
    "transformers.generation.utils",
    "transformers.modeling_layers",
    "transformers.modeling_utils",
    "vllm.entrypoints.common.cli_args",
    "vllm.model_executor.layers.quantization.modelopt",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.model_executor.models.transformers",
    "vllm.v1.engine.core",
    "vllm.v1.executor.uniproc_executor",
    "vllm.v1.worker.cpu.model_runner",
    "vllm_on_cpu.worker",
    "vllm_on_cpu.recurrent",
    "vllm_on_cpu.latent_attention",
    "ucm_adapt.vllm.connector",
)


def preload():
    for module in _MODULES:
        importlib.import_module(module)
    # Triton's interpreter rewrites each kernel at its first call. Do that now, for every child.
    for each in gc.get_objects():
        if type(each) is interpreter.InterpretedFunction and "v1.worker" in each.fn.__module__:
            each.rewrite()
    _hasten_interpreter()
    gc.freeze()


def _hasten_interpreter():
    """Make Triton's interpreter about twice as fast.

    It spends half of its time on overflow checks, and on patching `triton.language` again for every
    kernel call. This turns the checks off, and patches once for each module of kernels.
    """
    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def patch_for_good(kernel):
        if kernel.__module__ not in patched:
            patched.add(kernel.__module__)
            patch(kernel)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_for_good
