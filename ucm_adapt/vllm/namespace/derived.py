"""Namespace fields for the settings that a model works out while a worker builds it.

A model may write such settings into its configuration. If the workers are processes of their own,
the scheduler's copy of the configuration never gets the settings, so each worker reports them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.matrix import flag
from ucm_adapt.model.configs import portable

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig
    from vllm.model_executor.models.llama4 import Llama4Attention

# Under this key, a handshake has the worker's whole model configuration. The namespace gets only
# the entries that differ from the scheduler's copy.
_WORKER_CONFIG = "model_config_in_worker"


def in_worker(model: torch.nn.Module, config: ModelConfig) -> dict[str, Any]:
    """Returns the fields that this worker adds to its handshake. Most models have none."""
    from ucm_adapt.model.length_scaling import has_dynamic_rope

    fields: dict[str, Any] = {}
    # Llama 4 takes this from the generation configuration, or else from --max-model-len.
    if tunings := list(_temperature_tunings(model)):
        fields["attn_temperature_tuning"] = any(tunings)
    # With dynamic RoPE, a server whose maximum length makes it rescale positions is refused. Older
    # releases of ucm-adapt accepted it, so this field keeps us away from the blocks that it saved.
    if has_dynamic_rope(model):
        fields["rescales_positions"] = False
    if not _is_covered(model):
        fields[_WORKER_CONFIG] = portable(config.hf_config.to_dict())
    return fields


def _temperature_tunings(model: torch.nn.Module) -> Iterator[bool]:
    """Yields `attn_temperature_tuning` for each Llama 4 layer without RoPE; only those use it.

    The layers are recognized by their class's name, which spares importing the model's code.
    """
    layer: Llama4Attention
    for layer in model.modules():
        if any(kind.__name__ == "Llama4Attention" for kind in type(layer).__mro__) and layer.nope:
            yield bool(layer.attn_temperature_tuning)


def in_scheduler(rank: Mapping[str, Any], model_config: Any) -> dict[str, Any]:
    """Returns a rank's fields for the namespace. `model_config` is the scheduler's own copy."""
    fields = {name: value for name, value in rank.items() if name != _WORKER_CONFIG}
    if _WORKER_CONFIG in rank and (
        changes := dict(_changes(model_config, rank[_WORKER_CONFIG], ""))
    ):
        fields["derived_model_config"] = changes
    return fields


def _changes(before: Any, after: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields each entry that differs, as in `("rope_parameters.factor", 8.0)`."""
    if isinstance(before, Mapping) and isinstance(after, Mapping):
        for name in sorted(before.keys() | after.keys()):
            yield from _changes(before.get(name), after.get(name), f"{path}.{name}")
    elif before != after:
        yield path.lstrip("."), after


def _is_covered(model: torch.nn.Module) -> bool:
    """Whether the fields above cover all that the model writes into its own configuration.

    We have read what vLLM's own models write there, in the releases that have the flag. All but
    Llama 4's setting follows from the rest of the configuration, as DeepSeek's `rope_type` does,
    or only sizes a table. To put those in the namespace too would cost servers their stored blocks.
    """
    return flag("vllm", "derived_settings_are_known") and type(model).__module__.startswith("vllm.")
