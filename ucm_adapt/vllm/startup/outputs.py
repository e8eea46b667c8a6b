"""Refuses a launch that would return routed experts for each token, with a hit's left out.

A load restores only KV, so a loaded token has no such output. `scheduler/bypass.py` deals with
prompt log-probabilities, which a request asks for itself.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ucm_adapt.compat.matrix import variant
from ucm_adapt.vllm.startup import support

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Routing(NamedTuple):
    """Whether a launch returns each token's routed experts, and whether we can serve it."""

    is_returned: bool
    unsupported: str = ""  # If we cannot serve the launch, the end of the error's sentence.


def require_supported_routing(config: VllmConfig) -> None:
    """Refuses a launch that would return routed experts without those of the loaded tokens."""
    if reason := _routing(config).unsupported:
        raise support.refusal(f"routed experts (--enable-return-routed-experts){reason}")


def returns_routing(config: VllmConfig) -> bool:
    return _routing(config).is_returned


def routing_from_model_config(config: VllmConfig) -> Routing:
    """These releases refuse the flag together with any connector, so we need not."""
    return Routing(bool(config.model_config.enable_return_routed_experts))


def routing_without_hit_check(config: VllmConfig) -> Routing:
    """These releases accept a hit without checking that they have its tokens' routed experts."""
    if config.aux_output_config.enabled:
        return Routing(True, ", which this release expects of loaded tokens too")
    return Routing(False)


def routing_with_hit_check(config: VllmConfig) -> Routing:
    """These releases accept a hit only where they have the routed experts, or none are wanted."""
    return Routing(bool(config.aux_output_config.enabled))


def routing_with_shared_objects(config: VllmConfig) -> Routing:
    """These releases can also publish routed experts as shared objects, one for each block.

    The objects' prefix is new at each start, so vLLM would list objects for loaded blocks that
    nobody has written.
    """
    if config.aux_output_config.enabled and config.aux_output_config.object_key_prefix is not None:
        return Routing(True, " as shared objects (object_key_prefix)")
    return Routing(bool(config.aux_output_config.enabled))


_routing = variant(
    "vllm",
    routing_from_model_config,
    routing_without_hit_check,
    routing_with_hit_check,
    routing_with_shared_objects,
)
