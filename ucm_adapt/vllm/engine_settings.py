"""What the table of vLLM's settings refuses of a launch, and what it adds to each key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.settings.launch import Outcome, judge, settings_of_dataclasses
from ucm_adapt.compat.settings.table import Key
from ucm_adapt.engine.configs import portable
from ucm_adapt.keys import digest

if TYPE_CHECKING:
    from vllm.config import LoRAConfig, VllmConfig

_SCALES = "MultiModalConfig.mm_encoder_fp8_scale_path"


def refused(config: VllmConfig) -> list[str]:
    return _outcome(config).refused


def namespace_fields(config: VllmConfig, ranks: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    """Empty for most launches. A setting that cannot matter here is left out, to keep their ids."""
    model, outcome = config.model_config, _outcome(config)
    outcome.warn()
    keyed = outcome.keyed[Key.NAMESPACE]
    if all(len(rank["attention_backends"]) == 1 for rank in ranks):
        keyed.pop("AttentionConfig.backend_per_kind", None)
    # vLLM's own text models take only their configuration from a repository's code.
    runs_its_code = model.trust_remote_code and (
        model.multimodal_config is not None or model.using_transformers_backend()
    )
    if not runs_its_code:
        keyed.pop("ModelConfig.code_revision", None)
    return {"settings": portable(keyed)} if keyed else {}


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
