"""What vLLM can return for each token of a prompt. A load brings back KV, and none of these."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import variant
from ucm_adapt.vllm import support

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request

_ROUTING = "routed experts (--enable-return-routed-experts)"


def may_load(request: Request) -> bool:
    """Older releases let a request ask for prompt log-probabilities and for cache hits at once."""
    sampling: SamplingParams = request.sampling_params
    return support.may_load(request) and sampling.prompt_logprobs is None


def require_restorable(config: VllmConfig) -> None:
    returns_routing(config)


def returns_routing_by_model_flag(config: VllmConfig) -> bool:
    """vLLM itself refuses the flag beside any connector."""
    return bool(config.model_config.enable_return_routed_experts)


def returns_routing_unchecked(config: VllmConfig) -> bool:
    if config.aux_output_config.enabled:
        raise support.refusal(f"{_ROUTING}, which this release expects of loaded tokens too")
    return False


def caps_hits_to_routing(config: VllmConfig) -> bool:
    """vLLM takes a hit only where it still has the tokens' rows, or the request wants none."""
    return bool(config.aux_output_config.enabled)


def may_publish_routing(config: VllmConfig) -> bool:
    """vLLM would list an object for each loaded block, under a prefix that is new at each start."""
    if config.aux_output_config.enabled and config.aux_output_config.object_key_prefix is not None:
        raise support.refusal(f"{_ROUTING} as shared objects (object_key_prefix)")
    return bool(config.aux_output_config.enabled)


# Refuses the launch where a hit would leave rows out.
returns_routing = variant(
    "vllm",
    returns_routing_by_model_flag,
    returns_routing_unchecked,
    caps_hits_to_routing,
    may_publish_routing,
)
