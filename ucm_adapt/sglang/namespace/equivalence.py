"""Says which fields of an SGLang server's namespace do not shape KV."""

from __future__ import annotations

import inspect
import re
import sys

import torch

from ucm_adapt.model.length_scaling import has_dynamic_rope
from ucm_adapt.namespace.equivalence import Normalizer, normalize_model_config
from ucm_adapt.namespace.fields import Fields

# SGLang copies --context-length into the model's configuration, under this name.
_LENGTH = "context_len"
# These packages hold the layers that all models share. Such layers get their sizes as arguments,
# and where their source says `context_len`, it does not mean the configuration's entry.
_SHARED_LAYERS = ("torch.", "sglang.srt.layers.", "sglang.srt.lora.")


def normalizer_for(model: torch.nn.Module) -> Normalizer:
    """Returns the normalizer for `model`, which drops --context-length if the model ignores it.

    LongRoPE needs no care here, because its namespace also has the length in `max_model_len`.
    """
    ignored = () if has_dynamic_rope(model) or _may_read_length(model) else (_LENGTH,)

    def normalize(fields: Fields) -> Fields:
        model_config = normalize_model_config(fields.get("model_config"), *ignored)
        return {**fields, "model_config": model_config}

    return normalize


def _may_read_length(model: torch.nn.Module) -> bool:
    """Whether the model's own source code mentions the context length.

    A few models, such as Grok and MiMo-V2, build their RoPE from that length.
    """
    classes = {kind for layer in model.modules() for kind in type(layer).__mro__}
    names = {kind.__module__ for kind in classes if kind is not object}
    try:
        sources = [
            inspect.getsource(sys.modules[name])
            for name in names
            if not name.startswith(_SHARED_LAYERS)
        ]
    except (KeyError, OSError, TypeError):  # a model whose source we cannot see may read anything
        return True
    return any(re.search(rf"\b{_LENGTH}(gth)?\b", source) for source in sources)
