"""Handles the outputs that vLLM can return for each token of a prompt.

Those are prompt log-probabilities and routed experts. A load restores only KV, so a loaded token
has neither.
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


def returns_routing_by_model_flag(config: VllmConfig) -> Routing:
    """These releases refuse the flag together with any connector, so we need not."""
    return Routing(bool(config.model_config.enable_return_routed_experts))


def returns_routing_unchecked(config: VllmConfig) -> Routing:
    """These releases accept a hit without checking that they have its tokens' routed experts."""
    if config.aux_output_config.enabled:
        return Routing(True, ", which this release expects of loaded tokens too")
    return Routing(False)


def caps_hits_to_routing(config: VllmConfig) -> Routing:
    """These releases accept a hit only where they have the routed experts, or none are wanted."""
    return Routing(bool(config.aux_output_config.enabled))


def may_publish_routing(config: VllmConfig) -> Routing:
    """These releases can also publish routed experts as shared objects, one for each block.

    The objects' prefix is new at each start, so vLLM would list objects for loaded blocks that
    nobody has written.
    """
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
