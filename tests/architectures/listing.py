"""The generating architectures that the registries of both vLLM and transformers have."""

import functools

import transformers
from transformers.models.auto import modeling_auto
from vllm.model_executor.models import registry

_OF_VLLM = (
    registry._TEXT_GENERATION_MODELS,
    registry._MULTIMODAL_MODELS,
    registry._TRANSFORMERS_SUPPORTED_MODELS,
)
_OF_TRANSFORMERS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
)


@functools.cache
def architectures():
    """vLLM's name for each, and transformers' name. A few differ in case."""
    theirs = {name.lower(): name for table in _OF_TRANSFORMERS for name in table.values()}
    names = {name for table in _OF_VLLM for name in table if name.lower() in theirs}
    # Where vLLM has both spellings, they are one architecture.
    names -= {n for n in names if theirs[n.lower()] != n and theirs[n.lower()] in names}
    return {name: theirs[name.lower()] for name in sorted(names)}


def model_class(architecture):
    return getattr(transformers, architectures()[architecture])
