"""Lists the text-generating architectures that both vLLM and transformers register."""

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
    """Map vLLM's name for each architecture to transformers' name. A few differ in letter case."""
    theirs = {name.lower(): name for table in _OF_TRANSFORMERS for name in table.values()}
    names = {name for table in _OF_VLLM for name in table if name.lower() in theirs}
    # If vLLM registers both spellings of an architecture, keep only transformers' spelling.
    names -= {n for n in names if theirs[n.lower()] != n and theirs[n.lower()] in names}
    return {name: theirs[name.lower()] for name in sorted(names)}


def model_class(architecture):
    return getattr(transformers, architectures()[architecture])
