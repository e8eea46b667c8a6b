"""The fields of an SGLang server's namespace that do not shape KV."""

from __future__ import annotations

import inspect
import re
import sys

import torch

from ucm_adapt.model.length_scaling import has_dynamic_rope
from ucm_adapt.namespace.equivalence import Normalizer, normalize_model_config

# SGLang copies --context-length into the model's configuration, under this name.
_LENGTH = "context_len"
# Layers that models share. They get their sizes as arguments, and mean other things by that name.
_SHARED_LAYERS = ("torch.", "sglang.srt.layers.", "sglang.srt.lora.")


def normalizer_for(model: torch.nn.Module) -> Normalizer:
    """LongRoPE needs no care here: the length is then a field of its own as well."""
    harmless = () if has_dynamic_rope(model) or _may_read_length(model) else (_LENGTH,)
    return lambda fields: {
        **fields,
        "model_config": normalize_model_config(fields.get("model_config"), *harmless),
    }


def _may_read_length(model: torch.nn.Module) -> bool:
    """A few models, such as Grok and MiMo-V2, build RoPE from it. Their source shows which."""
    names = {kind.__module__ for layer in model.modules() for kind in type(layer).__mro__[:-1]}
    try:
        sources = [
            inspect.getsource(sys.modules[name])
            for name in names
            if not name.startswith(_SHARED_LAYERS)
        ]
    except (KeyError, OSError, TypeError):  # a model whose source we cannot see may read anything
        return True
    return any(re.search(rf"\b{_LENGTH}(gth)?\b", source) for source in sources)
