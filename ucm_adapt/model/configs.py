"""A model's configuration, as fields of a namespace."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping


def portable(value: object) -> object:
    """JSON values, less the entries that say where a model came from or what saved it."""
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
    """LongRoPE picks its factors, for every position, by the server's maximum length."""
    return "long_factor" in json.dumps(architecture)


def is_within_trained_length(architecture: object, length: int) -> bool:
    """Whether a server of that length would take LongRoPE's short factors."""
    trained = re.findall(r'"original_max_position_embeddings": (\d+)', json.dumps(architecture))
    return any(length <= int(each) for each in trained)
