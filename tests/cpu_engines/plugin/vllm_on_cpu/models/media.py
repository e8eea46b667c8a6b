"""Lets older vLLM releases process media on a CPU, with a transformers that is newer."""

import functools

import wrapt

_PROCESSORS = {"gemma4": "Gemma4Processor", "qwen3_omni_moe": "Qwen3OmniMoeProcessor"}


def _accept_any_placeholders(name, module):
    """Skip a check that text has a placeholder for each item, since vLLM adds some by itself."""
    getattr(module, name).validate_inputs = lambda *args, **kwargs: None


def _pair_sounds_with_videos(module):
    """transformers now wants to be told which sound is which video's. vLLM gives them in order."""
    processor = module.Qwen3OmniMoeProcessor
    call = processor.__call__

    @functools.wraps(call)
    def paired(self, *args, **kwargs):
        if kwargs.get("use_audio_in_video") and kwargs.get("videos") and kwargs.get("audio"):
            kwargs.setdefault("audio_from_video_indices", list(range(len(kwargs["videos"]))))
        return call(self, *args, **kwargs)

    processor.__call__ = paired


def _batch_without_pinning(module):
    """vLLM asks for pinned memory whenever a step has several items, and a CPU has none."""

    @wrapt.patch_function_wrapper(module, "group_and_batch_mm_kwargs")
    def unpinned(wrapped, instance, args, kwargs):
        return wrapped(*args, **kwargs | {"pin_memory": False})


def register():
    for family, name in _PROCESSORS.items():
        module = f"transformers.models.{family}.processing_{family}"
        wrapt.register_post_import_hook(functools.partial(_accept_any_placeholders, name), module)
    omni = "transformers.models.qwen3_omni_moe.processing_qwen3_omni_moe"
    wrapt.register_post_import_hook(_pair_sounds_with_videos, omni)
    wrapt.register_post_import_hook(_batch_without_pinning, "vllm.v1.worker.gpu.mm.encoder_runner")
