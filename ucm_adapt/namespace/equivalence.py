"""Removes from a launch's fields those that do not shape KV, such as a model's `use_cache`.

Launches that differ only in such fields are *equivalent*, and have one namespace in format 2. A
change to what is removed makes users' stored chunks unreachable.
"""

from __future__ import annotations

from collections.abc import Callable

from ucm_adapt.namespace.fields import Fields

# Returns the fields that shape KV. The function is also given the fields of format 1's stored
# manifests, so it has to accept any JSON object.
Normalizer = Callable[[Fields], Fields]

# These entries of a model's configuration matter only to training and to transformers' `generate`.
_NOT_FOR_SERVING = ("use_cache", "initializer_range", "output_attentions", "return_dict")


def normalize_model_config(config: object, *ignored: str) -> object:
    """Returns a model's configuration without the `ignored` entries and those no server reads."""
    if not isinstance(config, dict):
        return config
    return {key: item for key, item in config.items() if key not in (*ignored, *_NOT_FOR_SERVING)}
