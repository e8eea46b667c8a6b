"""The namespace fields that every engine has. docs/architecture.md lists all fields.

The fields are hashed into the namespace's id in both formats, so a change to any name or value here
makes all that users have stored unreachable. See `format_1` before you add one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ucm_adapt.model.configs import depends_on_length

Fields = Mapping[str, Any]


def base_fields(
    *,
    engine: str,
    cache_namespace: str,
    block_tokens: int,
    dtype: object,
    quantization: object,
    model_config: object,
    max_model_len: int,
    ranks: Sequence[Fields],
) -> dict[str, Any]:
    """Returns the fields to which an adapter adds those of its own engine.

    `engine` is the engine's name and release. `model_config` is the model's configuration as JSON
    values, with the launch's overrides applied. `ranks` has what each rank found in its own part of
    the model, such as the fingerprint of the weights and the KV layout.
    """
    fields = {
        "engine": engine,
        "cache_namespace": cache_namespace,
        "block_tokens": block_tokens,
        "dtype": str(dtype),
        "quantization": quantization,
        "model_config": model_config,
        "ranks": list(ranks),
    }
    # Most models compute the same KV at any maximum length, so such servers can share blocks.
    if depends_on_length(model_config):
        fields["max_model_len"] = max_model_len
    return fields
