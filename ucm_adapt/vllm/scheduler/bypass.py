"""Says which requests bypass the cache, and which may save but not load."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ucm_adapt.compat.activation import is_active
from ucm_adapt.compat.matrix import variant

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

# patches/connector.py adds a suffix to any hash that is not of the item's content.
_CONTENT_HASH = re.compile("[0-9a-f]{64,}")
# The modalities that media/settings.py keys, each with its name in the log.
_MEDIA = {"image": "an image", "vision_chunk": "an image", "audio": "audio", "video": "a video"}


def uncovered_input(request: Request) -> str | None:
    """Describes an input that shapes the request's KV and that our hashes do not cover, if any."""
    adapter: LoRARequest | None = request.lora_request
    if adapter is not None and not is_active("vllm"):
        return "a LoRA adapter, whose weights only ENABLE_UCM_PATCH=1 lets us see"
    if adapter is not None and adapter.load_inplace:
        return "a LoRA adapter that is read afresh in every step"
    feature: MultiModalFeatureSpec
    for feature in request.mm_features:
        if (item := _MEDIA.get(feature.modality)) is None:
            return f"{feature.modality} input"
        if not is_active("vllm"):
            return f"{item}, which only ENABLE_UCM_PATCH=1 lets us tell from a name for one"
        # A client's name for an item, or a request's number, can mean another after a restart.
        if not _CONTENT_HASH.fullmatch(feature.identifier.rpartition(":")[2]):
            return f"{item} that is known by a name, not by its hash"
    if request.prompt_embeds is not None:
        return "prompt embeddings"
    if request.resumable:
        return "streaming input"
    return None


def may_load(request: Request) -> bool:
    """False for a request that needs an output for each token of its prompt, which a load lacks."""
    # Older releases let a request ask for prompt log-probabilities and for cache hits at once.
    sampling: SamplingParams = request.sampling_params
    return _accepts_hits(request) and sampling.prompt_logprobs is None


def hits_allowed_by_skip_flag(request: Request) -> bool:
    return not request.skip_reading_prefix_cache


def hits_allowed_by_hit_limit(request: Request) -> bool:
    return not request.skip_reading_external_kv


_accepts_hits = variant("vllm", hits_allowed_by_skip_flag, hits_allowed_by_hit_limit)
