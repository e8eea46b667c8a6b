"""The fields of a vLLM server's namespace."""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.matrix import installed_release
from ucm_adapt.keys import Namespace, digest
from ucm_adapt.model.configs import is_within_trained_length, portable
from ucm_adapt.namespace.fields import base_fields
from ucm_adapt.vllm.namespace import derived
from ucm_adapt.vllm.startup import engine_settings

if TYPE_CHECKING:
    from vllm.config import MultiModalConfig, SpeculativeConfig, VllmConfig


def namespace_of(
    config: VllmConfig,
    block_tokens: int,
    ranks: Sequence[Mapping[str, Any]],
    user_text: str,
    private: bool = False,
) -> Namespace:
    """Returns the namespace that the launch's fields hash to in format 1.

    A `private` namespace is shared with no other server, and with no later start of this one.
    """
    fields = server_fields(config, block_tokens, ranks, user_text)
    if private:
        fields["private"] = secrets.token_hex(16)
    return Namespace.of(fields, **manifest_notes(config))


def server_fields(
    config: VllmConfig, block_tokens: int, ranks: Sequence[Mapping[str, Any]], user_text: str
) -> dict[str, Any]:
    """Returns the fields that describe the launch.

    `ranks` has what each worker found: the fingerprint of its weights, and its KV layout.
    `user_text` is the setting `cache_namespace`.
    """
    model = config.model_config
    release = installed_release("vllm")
    model_config = portable(model.hf_config.to_dict())  # with --hf-overrides applied
    fields = base_fields(
        engine=f"vllm {release.major}.{release.minor}",
        cache_namespace=user_text,
        block_tokens=block_tokens,
        dtype=model.dtype,
        quantization=[model.quantization, portable(model.quantization_config)],
        model_config=model_config,
        max_model_len=model.max_model_len,
        ranks=[derived.in_scheduler(rank, model_config) for rank in ranks],
    )
    fields["sliding_window"] = config.cache_config.sliding_window
    # With --max-model-len -1, vLLM shortens the length to fit its memory only after a LongRoPE
    # model has chosen its long factors. The KV is then not that of a server started at that length.
    is_fitted = "max_model_len" in fields and model.original_max_model_len == -1
    if is_fitted and is_within_trained_length(model_config, model.max_model_len):
        fields["max_model_len_is_fitted"] = True
    if any("draft_weights" in rank for rank in ranks):
        speculation: SpeculativeConfig = config.speculative_config
        draft = portable(speculation.draft_model_config.hf_config.to_dict())
        fields["draft"] = [speculation.method, speculation.num_speculative_tokens, draft]
    # Every 8-bit KV type is held in tensors of bytes, so the layout does not tell the types apart.
    if config.cache_config.cache_dtype.startswith("fp8"):
        fields["kv_cache_dtype"] = config.cache_config.cache_dtype
    # With `enable_kv_nz`, vllm-ascend orders MLA's channels in tiles. No shape or stride shows it.
    if isinstance(extra := config.additional_config, dict) and extra.get("enable_kv_nz"):
        fields["enable_kv_nz"] = extra["enable_kv_nz"]
    return fields | engine_settings.namespace_fields(config, ranks)


def manifest_notes(config: VllmConfig) -> dict[str, object]:
    """Returns what the manifest says besides the fields."""
    return {
        "first_written_for": config.model_config.model,
        # The fields show only the number of ranks, which is the product of these two sizes. The
        # manifest notes both, so that `ucm-adapt store explain` can name the one that differs.
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
        "pipeline_parallel_size": config.parallel_config.pipeline_parallel_size,
    }


def image_settings(config: VllmConfig) -> bytes:
    """Returns a digest of how the server processes every image, which an image's hash omits."""
    model = config.model_config
    media: MultiModalConfig | None = model.multimodal_config
    own = [] if media is None else [media.mm_processor_kwargs, media.media_io_kwargs]
    own += engine_settings.image_fields(config)
    settings = portable([model.hf_image_processor_config, *own])
    return digest(json.dumps(settings, sort_keys=True).encode())
