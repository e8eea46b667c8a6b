"""What the table of vLLM's settings refuses of a launch, and what it adds to each key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.settings.launch import Outcome, judge, settings_of_dataclasses
from ucm_adapt.compat.settings.table import Key
from ucm_adapt.keys import digest
from ucm_adapt.model.configs import portable

if TYPE_CHECKING:
    from vllm.config import LoRAConfig, ModelConfig, VllmConfig

_SCALES = "MultiModalConfig.mm_encoder_fp8_scale_path"
_ACTIVATION_TYPES = (
    "VLLM_HUMMING_INPUT_QUANT_CONFIG",
    "VLLM_MARLIN_INPUT_DTYPE",
    "VLLM_FP8_MOE_REQUANT_ACT",
)


def refused(config: VllmConfig) -> list[str]:
    return _outcome(config).refused


def namespace_fields(config: VllmConfig, ranks: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    """Empty for most launches. A setting that cannot matter here is left out, to keep their ids."""
    model, outcome = config.model_config, _outcome(config)
    outcome.warn()
    keyed = outcome.keyed[Key.NAMESPACE]
    backends = [rank["attention_backends"] for rank in ranks]
    idle = {
        "AttentionConfig.backend_per_kind": all(len(names) == 1 for names in backends),
        "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": not any(
            "AITER" in name for names in backends for name in names
        ),
        "ModelConfig.code_revision": not _runs_remote_code(model),
        "ModelConfig.model_impl": model.model_impl == "transformers" and not _has_own_code(model),
        **dict.fromkeys(_ACTIVATION_TYPES, model.quantization is None),
    }
    keyed = {name: value for name, value in keyed.items() if not idle.get(name)}
    return {"settings": portable(keyed)} if keyed else {}


def _runs_remote_code(model: ModelConfig) -> bool:
    """vLLM's own text models take only their configuration from a repository's code."""
    return bool(model.trust_remote_code) and (
        model.multimodal_config is not None or model.using_transformers_backend()
    )


def _has_own_code(model: ModelConfig) -> bool:
    """Otherwise vLLM runs the model on transformers' layers, whether it is asked to or not."""
    from vllm.model_executor.models.registry import ModelRegistry, _LazyRegisteredModel

    entries = [ModelRegistry.models.get(name) for name in model.architectures]
    return any(
        not (
            isinstance(entry, _LazyRegisteredModel) and entry.class_name.startswith("Transformers")
        )
        for entry in entries
        if entry is not None
    )


def image_fields(config: VllmConfig) -> list[object]:
    keyed = _outcome(config).keyed[Key.IMAGE]
    if _SCALES in keyed:  # the file can be written anew, or lie elsewhere on another host
        keyed[_SCALES] = digest(Path(keyed[_SCALES]).read_bytes()).hex()
    # Before we followed the encoder cache, such a server could save KV of a replaced adapter.
    lora: LoRAConfig | None = config.lora_config
    if lora is not None and lora.enable_tower_connector_lora:
        keyed["follows_encoder_cache"] = True
    return [keyed] if keyed else []


def records(config: VllmConfig) -> dict[str, Any]:
    """By the groups of the table. Each is None if the launch has no use for it."""
    return {
        "ModelConfig": config.model_config,
        "CacheConfig": config.cache_config,
        "AttentionConfig": config.attention_config,
        "MambaConfig": config.mamba_config,
        "LoRAConfig": config.lora_config,
        "MultiModalConfig": config.model_config.multimodal_config,
    }


def _outcome(config: VllmConfig) -> Outcome:
    return judge("vllm", settings_of_dataclasses(records(config)))
