"""Refuses the decode servers whose saves a prefill server could not use, or should not."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sglang.srt.configs.model_config import is_deepseek_dsa

from ucm_adapt.sglang.runtime.refusals import cannot_cache

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from ucm_adapt.sglang.runtime.launch import Launch, Resolved

OFFLOAD = "--disaggregation-decode-enable-offload-kvcache"
RADIX_CACHE = "--disaggregation-decode-enable-radix-cache"
_INSTEAD = f"pass {RADIX_CACHE} in its place, or name ucm-adapt on the prefill server alone"


def refused_on_decode(
    model: ModelConfig, launch: Launch, flags: Resolved, speculation: SpeculativeAlgorithm
) -> list[str]:
    """Returns a line for each refused flag of a decode server."""
    if launch.disaggregation_mode != "decode":
        return []
    offloads = flags.offloads_decoded_pages
    refused = {
        # Such a server decodes from whatever its pool happens to hold.
        ("--disaggregation-transfer-backend fake", "choose one that moves the KV"): (
            flags.transfer_backend == "fake"
        ),
        # Each would build a backend of its own.
        (f"{OFFLOAD} with --enable-hierarchical-cache", "start without one of the two"): (
            offloads and flags.has_hicache
        ),
        # The offload copies only the KV pool, and a hit on the prefill server needs every pool.
        (f"{OFFLOAD} with a draft model", _INSTEAD): (
            offloads and not speculation.is_none() and not speculation.is_ngram()
        ),
        (f"{OFFLOAD} with an indexer pool", _INSTEAD): (
            offloads and is_deepseek_dsa(model.hf_config) and flags.device != "npu"
        ),
        (f"{OFFLOAD} with a sliding-window pool", "name ucm-adapt on the prefill server alone"): (
            offloads and model.is_hybrid_swa
        ),
        # Its host pool does not know that a rank holds only some tokens of each page.
        (f"{OFFLOAD} with --dcp-size above 1", _INSTEAD): (
            offloads and launch.decode_context_ranks > 1
        ),
    }
    return [cannot_cache(*feature) for feature, is_used in refused.items() if is_used]
