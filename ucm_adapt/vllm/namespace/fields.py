"""The fields of a vLLM server's namespace."""

from __future__ import annotations

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ucm_adapt.compat.matrix import installed_release
from ucm_adapt.keys import Namespace, digest
from ucm_adapt.model.configs import depends_on_length, is_within_trained_length, portable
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
    """`ranks` has what each worker found: its weights and its KV layout.

    A `private` namespace is shared with no other server, and no later start.
    """
    model = config.model_config
    release = installed_release("vllm")
    architecture = portable(model.hf_config.to_dict())
    fields = {
        "engine": f"vllm {release.major}.{release.minor}",
        "cache_namespace": user_text,
        "block_tokens": block_tokens,
        "dtype": str(model.dtype),
        "quantization": [model.quantization, portable(model.quantization_config)],
        "sliding_window": config.cache_config.sliding_window,
        "model_config": architecture,  # with --hf-overrides applied
        "ranks": [derived.in_scheduler(rank, architecture) for rank in ranks],
    }
    if depends_on_length(architecture):
        fields["max_model_len"] = model.max_model_len
        # vLLM fits the length to its memory only after the model has chosen the long factors.
        is_fitted = model.original_max_model_len == -1
        if is_fitted and is_within_trained_length(architecture, model.max_model_len):
            fields["max_model_len_is_fitted"] = True
    if any("draft_weights" in rank for rank in ranks):
        speculation: SpeculativeConfig = config.speculative_config
        draft = portable(speculation.draft_model_config.hf_config.to_dict())
        fields["draft"] = [speculation.method, speculation.num_speculative_tokens, draft]
    if config.cache_config.cache_dtype.startswith("fp8"):  # its kinds are all stored as bytes
        fields["kv_cache_dtype"] = config.cache_config.cache_dtype
    # vllm-ascend then orders MLA's channels in tiles, which no shape or stride shows.
    if isinstance(extra := config.additional_config, dict) and extra.get("enable_kv_nz"):
        fields["enable_kv_nz"] = extra["enable_kv_nz"]
    fields |= engine_settings.namespace_fields(config, ranks)
    if private:
        fields["private"] = secrets.token_hex(16)
    return Namespace.of(
        fields,
        first_written_for=model.model,
        # The fields have only their product, and `store explain` should name the one that differs.
        tensor_parallel_size=config.parallel_config.tensor_parallel_size,
        pipeline_parallel_size=config.parallel_config.pipeline_parallel_size,
    )


def image_settings(config: VllmConfig) -> bytes:
    """What the server does to every image, which an image's own hash leaves out."""
    model = config.model_config
    media: MultiModalConfig | None = model.multimodal_config
    own = [] if media is None else [media.mm_processor_kwargs, media.media_io_kwargs]
    own += engine_settings.image_fields(config)
    settings = portable([model.hf_image_processor_config, *own])
    return digest(json.dumps(settings, sort_keys=True).encode())
