"""Finds what decides how a rank's pages are encoded, and shows in no tensor's shape or type."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ucm_adapt.vllm.layers.record import LayerGroup

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# In these types a page has a number for each channel, and nothing else.
_PLAIN_TYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")


def fields(groups: Sequence[LayerGroup], config: VllmConfig) -> dict[str, Any]:
    """Returns more fields for this rank's part of the namespace. Most launches have none."""
    layers = [layer for group in groups for layer in group.values()]
    found: dict[str, Any] = {}
    # This is the worker's copy of the setting, which a layer can change as it is built. A single
    # layer, or a draft, can also have a type of its own.
    cache_dtype: str = config.cache_config.cache_dtype
    packings = sorted({layer.packing for layer in layers if layer.packing})
    if packings or cache_dtype not in _PLAIN_TYPES:
        found["packed_kv"] = {"cache_dtype": cache_dtype, "layers": packings, **_hardware()}
    elif cache_dtype.startswith("fp8") and _fp8_dtype().endswith("fnuz"):
        # AMD's MI300 gives the same bytes other values than any other GPU does.
        found["fp8_dtype"] = _fp8_dtype()
    if any(layer.is_indexer for layer in layers):
        found["indexer"] = _hardware()
    # vLLM rebuilds these after a hit, which can change the KV of the layers above them.
    if unstored := [name for g in groups for name in g if not g[name].is_prefix_cacheable]:
        found["unstored_layers"] = unstored
    return found


def _hardware() -> dict[str, object]:
    """Kernels pack scales to suit the GPU's generation, under one backend's name.

    Blackwell interleaves nvfp4's scales for V, and keeps an indexer's scales as exponents where
    Hopper keeps floats. Some of AMD's GPUs have an 8-bit float of their own.
    """
    from vllm.platforms import current_platform

    capability = current_platform.get_device_capability()
    return {
        "compute_capability": None if capability is None else int(capability.major),
        "fp8_dtype": _fp8_dtype(),
    }


def _fp8_dtype() -> str:
    from vllm.platforms import current_platform

    return str(current_platform.fp8_dtype()).removeprefix("torch.")
