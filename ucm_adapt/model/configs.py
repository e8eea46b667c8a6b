"""Turns a model's Hugging Face configuration into fields of a namespace."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping


def portable(value: object) -> object:
    """Converts a configuration to JSON values that are equal for every copy of a model.

    It drops the entries that only say where the model came from or what saved it, such as
    `_name_or_path` and `transformers_version`.
    """
    if isinstance(value, Mapping):
        return {
            str(key): portable(item)
            for key, item in value.items()
            if not str(key).startswith("_") and key not in ("name_or_path", "transformers_version")
        }
    if isinstance(value, (list, tuple)):
        return [portable(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(str, value))
    return value if value is None or isinstance(value, (str, int, float)) else str(value)


def depends_on_length(architecture: object) -> bool:
    """Whether the model uses LongRoPE, whose KV depends on the server's maximum length.

    That length decides between the short and the long factors, which then apply to all positions.
    """
    return "long_factor" in json.dumps(architecture)


def is_within_trained_length(architecture: object, length: int) -> bool:
    """Whether a server with that maximum length would use LongRoPE's short factors."""
    trained = re.findall(r'"original_max_position_embeddings": (\d+)', json.dumps(architecture))
    return any(length <= int(each) for each in trained)
