"""Namespace fields for the settings that a model works out while a worker builds it.

With worker processes, the scheduler's copy of the configuration never gets them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.matrix import variant
from ucm_adapt.model.configs import portable

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig
    from vllm.model_executor.models.llama4 import Llama4Attention

# In a handshake only. The namespace has what differs from the scheduler's copy.
_WHOLE = "model_config_in_worker"


def in_worker(model: torch.nn.Module, config: ModelConfig) -> dict[str, Any]:
    """Further fields for this rank. Most models have none."""
    from ucm_adapt.model.length_scaling import has_dynamic_rope

    fields: dict[str, Any] = {}
    # Llama 4 takes this from the generation configuration, or else from --max-model-len.
    if tunings := list(_temperature_tunings(model)):
        fields["attn_temperature_tuning"] = any(tunings)
    # A server that is long enough to rescale is refused, but older ones of that length may have
    # saved blocks where this one would look.
    if has_dynamic_rope(model):
        fields["rescales_positions"] = False
    if not _is_covered(model):
        fields[_WHOLE] = portable(config.hf_config.to_dict())
    return fields


def _temperature_tunings(model: torch.nn.Module) -> Iterator[bool]:
    """Of the layers without RoPE, which alone use it. By name, to import no model's code."""
    layer: Llama4Attention
    for layer in model.modules():
        if any(kind.__name__ == "Llama4Attention" for kind in type(layer).__mro__) and layer.nope:
            yield bool(layer.attn_temperature_tuning)


def in_scheduler(rank: Mapping[str, Any], model_config: Any) -> dict[str, Any]:
    """A rank's fields as they go into the namespace. `model_config` is the scheduler's."""
    fields = {name: value for name, value in rank.items() if name != _WHOLE}
    if _WHOLE in rank and (changes := dict(_changes(model_config, rank[_WHOLE], ""))):
        fields["derived_model_config"] = changes
    return fields


def _changes(before: Any, after: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for name in sorted(before.keys() | after.keys()):
            yield from _changes(before.get(name), after.get(name), f"{path}.{name}")
    elif before != after:
        yield path.lstrip("."), after


def derives_known_settings(model: torch.nn.Module) -> bool:
    """We have read what vLLM's own models write into their configuration in these releases.

    All but Llama 4's setting follows from the rest of it, as DeepSeek's `rope_type` does, or only
    sizes a table. Keying those too would cost sound servers their stored blocks.
    """
    return type(model).__module__.startswith("vllm.")


def may_derive_any_setting(model: torch.nn.Module) -> bool:
    return False


_is_covered = variant("vllm", derives_known_settings, may_derive_any_setting)
