"""Tells which layers wait for a layerwise load before they read their KV.

vLLM does not declare that. A layer that we wrongly count on is noticed in its first pass, which is
then thrown away.
"""

from __future__ import annotations

# The method that reaches the hook, by the class that defines it. vLLM gives the first two a hook,
# and patches/hybrid_mamba.py the others.
_HOOKED_METHODS = {
    "Attention": "forward",
    "MLAAttention": "forward",
    "MambaMixer2": "conv_ssm_forward",
    "ShortConv": "forward_cuda",
    "QwenGatedDeltaNetAttention": "_forward_core",
}


def has_hook(layer: object) -> bool:
    """Whether the layer runs one of those methods. A subclass that overrides it may not."""
    overridden: set[str] = set()
    for each in type(layer).__mro__:
        if each.__module__.startswith("vllm.") and each.__name__ in _HOOKED_METHODS:
            return _HOOKED_METHODS[each.__name__] not in overridden
        overridden.update(vars(each))
    return False
