"""Reads from vLLM's `Request` what shapes its KV."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.keys import Medium
from ucm_adapt.vllm.planner.inputs import Inputs, LoraAdapter

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.request import Request


def inputs_of(request: Request, image_settings: bytes) -> Inputs:
    """`image_settings` is a digest of what the server does to every image."""
    images = []
    feature: MultiModalFeatureSpec
    for feature in request.mm_features:
        content = image_settings + feature.identifier.encode()
        images.append(Medium(feature.mm_position.offset, feature.mm_position.length, content))
    return Inputs(request.all_token_ids, request.cache_salt, images, lora_adapter_of(request))


def lora_adapter_of(request: Request) -> LoraAdapter | None:
    lora: LoRARequest | None = request.lora_request
    return None if lora is None else LoraAdapter(lora.lora_int_id, lora.lora_name, lora)
