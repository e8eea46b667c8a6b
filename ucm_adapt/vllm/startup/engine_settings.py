"""Applies compat/settings/vllm.toml to a launch: which settings are refused or keyed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.matrix import flag
from ucm_adapt.compat.settings.launch import Outcome, judge, settings_of_dataclasses
from ucm_adapt.compat.settings.table import Key
from ucm_adapt.keys import digest
from ucm_adapt.model.configs import portable
from ucm_adapt.vllm.startup.speculation import has_draft, is_autoregressive

if TYPE_CHECKING:
    from vllm.config import LoRAConfig, ModelConfig, VllmConfig
    from vllm.model_executor.models.registry import _ModelInfo

_ENCODER_SCALES = "MultiModalConfig.mm_encoder_fp8_scale_path"
_NORMALISES_ON_DEVICE = "MultiModalConfig.mm_device_do_normalize"
# These environment variables act only on a quantised model.
_QUANTISATION_VARIABLES = (
    "VLLM_HUMMING_INPUT_QUANT_CONFIG",
    "VLLM_MARLIN_INPUT_DTYPE",
    "VLLM_FP8_MOE_REQUANT_ACT",
    "VLLM_ROCM_USE_AITER_MOE_SITUV2",
)
# These settings act only on a model with an indexer.
_INDEXER_SETTINGS = (
    "AttentionConfig.indexer_kv_dtype",
    "AttentionConfig.indexer_sparse_logits",
    "AttentionConfig.use_fp4_indexer_cache",
    "CacheConfig.swa_bounded_replay",
    "VLLM_ROCM_USE_AITER_MOE_A4W4_DSV4",
)


def refused(config: VllmConfig) -> list[str]:
    """Lists the launch's refused settings, each as it is typed on the command line."""
    return _outcome(config).refused


def namespace_fields(config: VllmConfig, ranks: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    """Returns the keyed settings as a field of the namespace. Most launches have none.

    `ranks` has each worker's namespace fields. A setting that has no effect on this launch is left
    out, so that the launch keeps the namespace that it has without the setting.
    """
    model, outcome = config.model_config, _outcome(config)
    outcome.warn()
    keyed = outcome.keyed[Key.NAMESPACE]
    backends = [rank["attention_backends"] for rank in ranks]
    has_no_effect = {
        "AttentionConfig.backend_per_kind": all(len(names) == 1 for names in backends),
        "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT": not any(
            "AITER" in name for names in backends for name in names
        ),
        "ModelConfig.code_revision": not _runs_remote_code(model),
        "ModelConfig.model_impl": model.model_impl == "transformers" and not _has_own_code(model),
        # An autoregressive draft keeps the namespace that it had before we knew of this variable.
        "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM": (
            not has_draft(config) or is_autoregressive(config.speculative_config)
        ),
        **dict.fromkeys(_QUANTISATION_VARIABLES, model.quantization is None),
        **dict.fromkeys(_INDEXER_SETTINGS, not any("indexer" in rank for rank in ranks)),
    }
    keyed = {name: value for name, value in keyed.items() if not has_no_effect.get(name)}
    return {"settings": portable(keyed)} if keyed else {}


def _runs_remote_code(model: ModelConfig) -> bool:
    """Whether a repository's code shapes KV. vLLM's text models use it only for the config."""
    return bool(model.trust_remote_code) and (
        model.multimodal_config is not None or model.using_transformers_backend()
    )


def _has_own_code(model: ModelConfig) -> bool:
    """Whether vLLM has its own implementation of the model.

    If it has none, it runs the model on transformers' layers with or without `--model-impl`.
    """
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
    """Returns the settings that go into the key of each image. Most launches have none."""
    keyed = _outcome(config).keyed[Key.IMAGE]
    # The file is keyed by its contents: it can be rewritten, or have another path on another host.
    if _ENCODER_SCALES in keyed:
        keyed[_ENCODER_SCALES] = digest(Path(keyed[_ENCODER_SCALES]).read_bytes()).hex()
    # vLLM turns this off for a model that cannot do it, so all servers of such a model agree.
    if not _can_normalise_on_device(config.model_config):
        keyed.pop(_NORMALISES_ON_DEVICE, None)
    # An older ucm-adapt did not track vLLM's encoder cache, so with LoRA in the encoder it could
    # save KV that came from a replaced LoRA adapter. This field keeps us away from those blocks.
    lora: LoRAConfig | None = config.lora_config
    if lora is not None and lora.enable_tower_connector_lora:
        keyed["follows_encoder_cache"] = True
    return [keyed] if keyed else []


def _can_normalise_on_device(model: ModelConfig) -> bool:
    if flag("vllm", "has_mm_device_do_normalize"):
        info: _ModelInfo = model._model_info
        return bool(info.supports_mm_device_do_normalize)
    return False


def records(config: VllmConfig) -> dict[str, Any]:
    """Maps each group of the table to vLLM's config object, or to None if the launch has none."""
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
