"""What vLLM can return for each token of a prompt. A load brings back KV, and none of these."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ucm_adapt.compat.matrix import variant
from ucm_adapt.vllm.startup import support

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.v1.request import Request


class Routing(NamedTuple):
    """What a launch does about each token's routed experts."""

    is_returned: bool
    unsupported: str = ""  # the end of the refusal's sentence, if we cannot serve the launch


def may_load(request: Request) -> bool:
    """Older releases let a request ask for prompt log-probabilities and for cache hits at once."""
    sampling: SamplingParams = request.sampling_params
    return support.may_load(request) and sampling.prompt_logprobs is None


def require_supported_routing(config: VllmConfig) -> None:
    """Refuse a launch that would return routed experts with the rows of a hit left out."""
    if reason := _routing(config).unsupported:
        raise support.refusal(f"routed experts (--enable-return-routed-experts){reason}")


def returns_routing(config: VllmConfig) -> bool:
    return _routing(config).is_returned


def returns_routing_by_model_flag(config: VllmConfig) -> Routing:
    """vLLM itself refuses the flag beside any connector."""
    return Routing(bool(config.model_config.enable_return_routed_experts))


def returns_routing_unchecked(config: VllmConfig) -> Routing:
    if config.aux_output_config.enabled:
        return Routing(True, ", which this release expects of loaded tokens too")
    return Routing(False)


def caps_hits_to_routing(config: VllmConfig) -> Routing:
    """vLLM takes a hit only where it still has the tokens' rows, or the request wants none."""
    return Routing(bool(config.aux_output_config.enabled))


def may_publish_routing(config: VllmConfig) -> Routing:
    """vLLM would list an object for each loaded block, under a prefix that is new at each start."""
    if config.aux_output_config.enabled and config.aux_output_config.object_key_prefix is not None:
        return Routing(True, " as shared objects (object_key_prefix)")
    return Routing(bool(config.aux_output_config.enabled))


_routing = variant(
    "vllm",
    returns_routing_by_model_flag,
    returns_routing_unchecked,
    caps_hits_to_routing,
    may_publish_routing,
)
