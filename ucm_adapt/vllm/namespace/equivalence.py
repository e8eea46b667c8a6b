"""Says which fields of a vLLM server's namespace do not shape KV."""

from __future__ import annotations

from ucm_adapt.namespace.equivalence import normalize_model_config
from ucm_adapt.namespace.fields import Fields

# With these kinds of RoPE, a model's maximum length only sizes the table of cosines and sines.
_ROPE_SAME_AT_ANY_LENGTH = ("default", "llama3")


def normalize(fields: Fields) -> Fields:
    """Returns `fields` in a form that is the same for all equivalent namespaces."""
    kept = {**fields, "model_config": normalize_model_config(fields.get("model_config"))}
    if kept.get("kv_cache_dtype") == "fp8":  # vLLM has two names for this type
        kept["kv_cache_dtype"] = "fp8_e4m3"
    match fields.get("draft"):
        # vLLM raises a draft model's `max_position_embeddings` to --max-model-len, so two launches
        # that differ only in that flag have different draft configurations.
        case [method, tokens, {"rope_parameters": {"rope_type": kind}} as config] if (
            kind in _ROPE_SAME_AT_ANY_LENGTH
        ):
            draft_config = normalize_model_config(config, "max_position_embeddings")
            kept["draft"] = [method, tokens, draft_config]
    return kept
