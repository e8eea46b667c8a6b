"""The fields of a vLLM server's namespace."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.matrix import installed_release
from ucm_adapt.keys import Namespace

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def namespace_of(
    config: VllmConfig, block_tokens: int, ranks: Sequence[Mapping[str, Any]], user_text: str
) -> Namespace:
    """`ranks` has what each tensor-parallel worker found: its weights and its KV layout."""
    model = config.model_config
    release = installed_release("vllm")
    architecture = _portable(model.hf_config.to_dict())
    fields = {
        "engine": f"vllm {release.major}.{release.minor}",
        "cache_namespace": user_text,
        "block_tokens": block_tokens,
        "dtype": str(model.dtype),
        "quantization": [model.quantization, _portable(model.quantization_config)],
        "sliding_window": config.cache_config.sliding_window,
        "model_config": architecture,  # with --hf-overrides applied
        "ranks": list(ranks),
    }
    # LongRoPE picks its factors, for every position, by the server's maximum length.
    if "long_factor" in json.dumps(architecture):
        fields["max_model_len"] = model.max_model_len
    return Namespace.of(fields, first_written_for=model.model)


def _portable(value: object) -> object:
    """JSON values, less the entries that say where a model came from or what saved it."""
    if isinstance(value, Mapping):
        return {
            str(key): _portable(item)
            for key, item in value.items()
            if not str(key).startswith("_") and key not in ("name_or_path", "transformers_version")
        }
    if isinstance(value, (list, tuple)):
        return [_portable(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    return value if value is None or isinstance(value, (str, int, float)) else str(value)
