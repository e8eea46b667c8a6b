"""The fields of a vLLM server's namespace that do not shape KV."""

from __future__ import annotations

from ucm_adapt.namespace.equivalence import Fields, without

# With these kinds of RoPE, a model's maximum length only sizes a table.
_SAME_AT_ANY_LENGTH = ("default", "llama3")


def essence(fields: Fields) -> Fields:
    kept = {**fields, "model_config": without(fields.get("model_config"))}
    if kept.get("kv_cache_dtype") == "fp8":  # two names for one type
        kept["kv_cache_dtype"] = "fp8_e4m3"
    match fields.get("draft"):
        # vLLM raises a draft's maximum length to --max-model-len.
        case [method, tokens, {"rope_parameters": {"rope_type": kind}} as config] if (
            kind in _SAME_AT_ANY_LENGTH
        ):
            kept["draft"] = [method, tokens, without(config, "max_position_embeddings")]
    return kept
