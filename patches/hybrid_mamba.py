"""What Mamba-family layers need beyond the connector's handling of cache groups."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ucm_adapt.compat.patch import Call, patch
from ucm_adapt.vllm import events

if TYPE_CHECKING:
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.layers.mamba.short_conv import ShortConv
    from vllm.v1.core.kv_cache_coordinator import HybridKVCacheCoordinator


@patch(
    "vllm.v1.core.kv_cache_coordinator:HybridKVCacheCoordinator.find_longest_cache_hit_per_group"
)
def agreed_local_hit(
    wrapped: Call[object],
    self: HybridKVCacheCoordinator,
    block_hashes: list[bytes],
    max_cache_hit_length: int,
) -> object:
    """Limit the local hit to what every cache group has.

    When it has a connector, vLLM takes the longest hit of any group, and trusts the connector to
    supply the state at its end. If we miss, the request would go on with no state at all.
    """
    if not events.has_scheduler():
        return wrapped()
    blocks, tokens, _ = self.find_longest_cache_hit(block_hashes, max_cache_hit_length)
    return blocks, (tokens,) * len(blocks)


# Each target below runs inside a registered operator, so torch.compile leaves our wrapper alone.


@patch("vllm.model_executor.layers.mamba.mamba_mixer2:MambaMixer2.conv_ssm_forward")
def mamba2_hooks(wrapped: Call[object], self: MambaMixer2) -> object:
    """Make a Mamba-2 layer wait for a layerwise load, or it would read its state too early."""
    return events.run_layer(self.prefix, wrapped)


@patch("vllm.model_executor.layers.mamba.short_conv:ShortConv.forward_cuda")
def short_convolution_hooks(wrapped: Call[object], self: ShortConv) -> object:
    """Make a short convolution wait for a layerwise load."""
    return events.run_layer(self.prefix, wrapped)


@patch(
    "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:"
    "QwenGatedDeltaNetAttention._forward_core"
)
def gated_delta_hooks(wrapped: Call[object], self: QwenGatedDeltaNetAttention) -> object:
    """Make a gated delta layer wait. Decode-only batches skip this method, and have no load."""
    return events.run_layer(self.prefix, wrapped)
