"""Reads from vLLM's `Request` what shapes its KV."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ucm_adapt.keys import Medium
from ucm_adapt.vllm.planner.inputs import Inputs, LoraAdapter

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request


def inputs_of(request: Request, media: Sequence[Medium]) -> Inputs:
    return Inputs(request.all_token_ids, request.cache_salt, media, lora_adapter_of(request))


def lora_adapter_of(request: Request) -> LoraAdapter | None:
    lora: LoRARequest | None = request.lora_request
    return None if lora is None else LoraAdapter(lora.lora_int_id, lora.lora_name, lora)
