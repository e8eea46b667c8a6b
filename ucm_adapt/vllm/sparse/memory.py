"""Checks that the device has memory for the summaries, which vLLM does not count."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch

from ucm_adapt.compat.matrix import variant
from ucm_adapt.errors import ConfigError

if TYPE_CHECKING:
    from vllm.config import CacheConfig

# The fraction of the device's memory that is kept free for the selector's temporary tensors.
_TEMPORARY_FRACTION = 0.01


def require_summaries_fit(cache: CacheConfig, device: torch.device, summary_bytes: int) -> None:
    """Refuses a `--gpu-memory-utilization` that leaves too little memory for the summaries.

    Summaries of 4 GiB on a device of 80 GiB allow at most 0.94. It is not enough that allocating
    them succeeds: they could take the memory that vLLM has left for activations, and a long
    prefill would then fail.
    """
    sized_by_hand = cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override
    if sized_by_hand or (total := device_bytes(device)) is None:
        return
    highest = math.floor(100 * (1 - summary_bytes / total - _TEMPORARY_FRACTION)) / 100
    if _utilization(cache) > highest:
        advice = f"set --gpu-memory-utilization to {highest:g} or less"
        raise out_of_memory_error(summary_bytes, advice)


def out_of_memory_error(summary_bytes: int, advice: str) -> ConfigError:
    size = f"{summary_bytes / 2**20:.0f} MiB"
    return ConfigError(f"sparse attention's summaries need {size} beside the KV cache: {advice}")


def device_bytes(device: torch.device) -> int | None:
    """The total memory of a CUDA device, or None for any other device."""
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None


def configured_utilization(cache: CacheConfig) -> float:
    return float(cache.gpu_memory_utilization)


def resolved_utilization(cache: CacheConfig) -> float:
    return float(cache.resolved_gpu_memory_utilization)


_utilization = variant("vllm", configured_utilization, resolved_utilization)
